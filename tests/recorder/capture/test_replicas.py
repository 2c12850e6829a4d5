from contextlib import suppress

import pytest
import torch

import recorder
from tests.support.processes import answer


def test_the_threads_of_data_parallel_are_a_gap(tmp_path):
    model, x = torch.nn.Linear(2, 1), torch.ones(2, 2)
    wrapper = torch.nn.DataParallel(model)

    def step():
        with suppress(AssertionError, RuntimeError):  # without two devices, torch then refuses to start them
            wrapper.parallel_apply([model, model], [x, x], None)
        return wrapper.module(x).sum()

    with pytest.warns(recorder.RecorderWarning, match="DataParallel") as caught:
        recorder.record(step, tmp_path / "run.h5", steps=2)

    found = answer("first-bad", tmp_path / "run.h5")
    assert (found["verdict"], len(caught)) == ("inconclusive", 1)
    assert "DataParallel" in found["gaps"][0]
