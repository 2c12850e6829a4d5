"""A GPU's backward pass runs on a thread of autograd's own. On the CPU, so does one that is nested deeply enough."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.support.traces import ops_of

NESTING_THAT_AUTOGRAD_ALLOWS = 60


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.action()
        return gradient, None


def nested(depth, action):
    Nested.apply(
        torch.ones((), requires_grad=True), lambda: nested(depth - 1, action) if depth else action()
    ).backward()


class Curve(nn.Module):
    def forward(self, x):
        x = x.sin()  # sine
        x = x.tanh()
        return x.exp()


@pytest.mark.parametrize("second_order", [False, True])
def test_backward_on_another_thread_keeps_its_lines_and_modules(tmp_path, second_order):
    def lines(depth):
        model, x, threads = nn.Sequential(Curve()), torch.ones(3, requires_grad=True), set()
        x.register_hook(lambda gradient: threads.add(threading.get_ident()))

        def step():
            loss = model(x).sum()
            if second_order:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()

        with recorder.Recorder(tmp_path / f"{depth}.h5") as recording, recording.step():
            nested(depth, step)
        with Trace(tmp_path / f"{depth}.h5") as trace:
            assert not trace.gaps
            ops = [op for op in ops_of(trace.step(0)) if op.node not in (None, "NestedBackward", "AccumulateGrad")]
        assert (threads == {threading.get_ident()}) == (depth == 0)
        return sorted((op.node, op.operator.name, op.module or "", op.location.code) for op in ops)

    with ThreadPoolExecutor(1) as new_thread:  # which numbers its nodes from 0, as the worker does
        found, expected = new_thread.map(lines, [NESTING_THAT_AUTOGRAD_ALLOWS, 0])

    assert ("SinBackward0", "aten.cos.default", "0", "x = x.sin()  # sine") in found
    assert found == expected
