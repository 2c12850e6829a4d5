"""How many parameters `first-bad` says that a nan reached."""

import torch
from torch import nn

import recorder
from tests.support.training import analyze


def reach_of(weights, path):
    def step():
        (weights[0].log() * weights[1] + weights[2]).sum().backward()

    recorder.record(step, path)
    (line,) = [line for line in analyze("first-bad", path)["culprit"]["evidence"] if line.startswith("reached")]
    return line


def test_parameters_without_names_are_not_counted_as_one(tmp_path):
    weights = nn.ParameterList(-torch.ones(2) for _ in range(3))  # never called, so never named
    assert reach_of(weights, tmp_path / "run.h5") == "reached the loss 3 ops later"


def test_named_parameters_are_counted(tmp_path):
    weights = [nn.Parameter(-torch.ones(2)) for _ in range(3)]
    assert reach_of(weights, tmp_path / "run.h5").endswith("then the gradients of 1 of 3 parameters")
