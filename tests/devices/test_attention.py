"""Efficient attention pads its logsumexp with +inf, to a multiple of 32."""

import pytest
import torch
from torch import nn

import recorder
from tests.devices.accelerator import DEVICE
from tests.devices.test_late_summaries import extra_cost
from tests.support.traces import analyse

LENGTH = 33


def attend(q, v):
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, v, None, True)[0]


def make_step(layers, tail=lambda y: y.square().mean()):
    torch.manual_seed(0)
    weight, x = nn.Parameter(torch.randn(8).to(DEVICE)), torch.randn(2, 2, LENGTH, 8).to(DEVICE)

    def step():
        y = x
        for _ in range(layers):
            y = attend(y * weight, y)
        tail(y).backward()

    return step


@pytest.mark.parametrize("layers", [1, 12])
def test_a_healthy_step_is_clean_and_does_not_wait_for_each_layer(tmp_path, layers):
    assert extra_cost(lambda: make_step(layers), tmp_path / "run.h5")[1] <= 2


def test_an_overflow_in_the_backward_is_not_blamed_on_the_forward(tmp_path):
    q, v = torch.zeros(1, 1, LENGTH, 8), nn.Parameter(torch.zeros(1, 1, LENGTH, 8).to(DEVICE))
    q[..., 0, 0], q[..., 1:, 0] = 30, 1  # every row attends to the first, whose gradient is then their sum
    q, gradient = q.to(DEVICE), torch.full(v.shape, 1e38).to(DEVICE)
    recorder.record(lambda: (attend(q, v) * gradient).sum().backward(), tmp_path / "run.h5")

    assert v.grad.isposinf().any()
    assert not v.grad.isnan().any()
    finding = analyse(tmp_path / "run.h5")
    op = finding.culprit.op
    assert (op.operator.name, finding.gaps) == ("aten._scaled_dot_product_efficient_attention_backward.default", ())


def test_a_nan_that_passes_through_the_backward_keeps_its_line(tmp_path):
    recorder.record(make_step(2, tail=lambda y: (y * 0).sqrt().sum()), tmp_path / "run.h5")

    finding = analyse(tmp_path / "run.h5")
    assert ("sqrt" in finding.culprit.op.location.code, finding.others) == (True, ())
