"""Memory that was never written is no data, whatever it happens to hold."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import recorder
from analyzer.findings.timeline import timeline
from analyzer.reading.run import Run
from tests.analyzer.diff.support import compare, run_diff


class Litter(TorchDispatchMode):
    """Leaves a number in fresh memory, below the recorder, as an earlier tensor would have."""

    def __init__(self, number):
        super().__init__()
        self.number = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.fill_(self.number) if "empty" in func.__name__ and result.is_floating_point() else result


def record(build, folder, litter=(1e30, -3e20), steps=2):
    paths = folder / "a.h5", folder / "b.h5"
    for path, changed, number in zip(paths, (False, True), litter, strict=True):
        torch.manual_seed(0)
        step = build(changed)
        with Litter(number):
            recorder.record(step, path, steps=steps)
    return paths


def circular_padding(changed):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular") for _ in range(2)))
    x = torch.randn(2, 3, 8, 8)
    return lambda: model(x).square().mean().backward()


def filled_by_index(changed):
    x = torch.randn(4, 8)

    def step():
        out = torch.empty(4, 8)
        for rows in torch.tensor([[0, 2], [3, 1]]):
            out[rows] = x[rows].tanh()
        return out.sum()

    return step


def filled_over_the_steps(changed):
    x, cache, count = torch.randn(4, 8), [], itertools.count()

    def step():
        row = next(count)
        cache[:] = cache or [torch.empty(4, 8)]
        cache[0][row] = x[row].tanh()
        return (cache[0].double() * 2)[: row + 1].sum()

    return step


@pytest.mark.parametrize("build", [circular_padding, filled_by_index, filled_over_the_steps])
def test_garbage_is_neither_a_difference_nor_a_peak(build, tmp_path):
    paths = record(build, tmp_path)
    assert compare(*paths).verdict == compare(*paths, exact=True).verdict == "same"
    with Run(paths[:1]) as run:
        assert max(extreme.magnitude for extreme in timeline(run.trace()).headroom) < 100


def test_the_written_part_still_counts(tmp_path):
    def build(changed):
        x = torch.randn(2, 8)

        def step():
            out = torch.empty(4, 8)
            out[:2] = x.flip(0) if changed else x
            return out

        return step

    assert compare(*record(build, tmp_path)).verdict == "different"


def test_a_result_made_of_garbage_is_a_difference(tmp_path):
    def step():
        out = torch.empty(4, 8)
        out[:3] = 1.0
        return out.sum()

    shown = run_diff(*record(lambda changed: step, tmp_path)).stdout
    assert shown.startswith("different") and "reads memory that no recorded op has written" in shown
