"""Kernels that pass no dispatcher. NumPy on a tensor's raw memory stands for an extension's."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.support import commands
from tests.support.processes import answer, python
from tests.support.scripts import own_settings
from tests.support.traces import analyse, ops_of

pytestmark = pytest.mark.filterwarnings("ignore", "error::recorder.RecorderWarning")


def raw(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())).reshape(
        tensor.shape
    )


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, spread = torch.empty_like(x), x.new_empty(len(x), 1)
        raw(spread)[:] = np.sqrt((raw(x) ** 2).mean(-1, keepdims=True))
        raw(y)[:] = raw(x) / raw(spread)
        ctx.save_for_backward(spread)
        return y.view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        (spread,), gradient = ctx.saved_tensors, gradient.contiguous()
        result = torch.empty_like(gradient)
        raw(result)[:] = raw(gradient) / raw(spread)
        return result


class RootInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        np.sqrt(raw(x), out=raw(x))
        ctx.root = x.detach()
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        raw(gradient)[:] /= 2 * raw(ctx.root)
        return gradient


class SumOfLogs(torch.autograd.Function):
    """Like a fused loss: the kernel fills zeros, and an op sums them before the function returns."""

    @staticmethod
    def forward(ctx, x):
        logs = torch.zeros_like(x)
        raw(logs)[:] = np.log(raw(x))
        return logs.sum(-1, keepdim=True).expand(x.shape)

    backward = staticmethod(lambda ctx, gradient: gradient)


class Forgets(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.empty_like(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


@torch.library.custom_op("nananalyze_tests::attend_backward", mutates_args=("dq",))
def attend_backward(gradient: torch.Tensor, dq: torch.Tensor, factor: float) -> None:
    dq.copy_(gradient * factor / factor)


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, factor):
        ctx.factor = factor
        return q * 1

    @staticmethod
    def backward(ctx, gradient):
        attend_backward(gradient, dq := torch.empty_like(gradient), ctx.factor)
        return dq, None


@pytest.fixture(params=["at once", "batched", "watched", "over nan"])
def train(request, tmp_path, monkeypatch):
    """Over nan, every tensor from `empty` holds nothing else."""
    monkeypatch.setenv("NANANALYZE_BATCHED", str(int(request.param == "batched")))

    def train(middle):
        torch.manual_seed(0)
        first, last, x = nn.Linear(8, 8), nn.Linear(8, 1), torch.randn(4, 8)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.01)
        with own_settings(), recorder.Recorder(tmp_path / "run.h5", watch=request.param == "watched"):
            torch.use_deterministic_algorithms(request.param == "over nan" or middle == Forgets.apply)
            for _ in range(2):
                optimizer.zero_grad()
                last(middle(first(x))).square().mean().backward()
                optimizer.step()
        return analyse(tmp_path / "run.h5")

    return train


KERNELS = pytest.mark.parametrize(
    "kernel", [Norm.apply, RootInPlace.apply, SumOfLogs.apply], ids=["fills", "in place", "sums"]
)


@KERNELS
def test_a_healthy_kernel_is_clean(kernel, train):
    found = train(lambda h: kernel(h.exp()))
    assert (found.verdict, found.harmless) == ("clean", ())


@KERNELS
def test_a_nan_that_passes_through_is_traced_to_its_source(kernel, train):
    found = train(lambda h: kernel(h.log().abs()))
    assert (found.culprit.op.name, found.culprit.cause, found.others) == ("aten.log.default", "log-of-negative", ())
    assert any(op.name.startswith("function.") for op in found.path)


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (lambda h: Norm.apply(h * (torch.arange(4) > 0)[:, None]), "Norm.forward"),
        (lambda h: RootInPlace.apply(h * 1), "RootInPlace.forward"),
        (lambda h: RootInPlace.apply(h * h * 0), "RootInPlace.backward"),
        (lambda h: SumOfLogs.apply(h), "SumOfLogs.forward"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_nan_that_is_born_inside_names_the_function_with_its_inputs(middle, name, train, tmp_path):
    culprit = train(middle).culprit
    op = culprit.op
    assert (op.name, op.phase, op.step, culprit.cause) == (f"function.{name}", name.split(".")[1], 0, "foreign-kernel")
    assert f"{name.split('.')[0]}.apply(" in op.location.code and f"`{name}`" in culprit.explanation
    assert commands.answer("show", tmp_path / "run.h5", op.id)["inputs"][0]["saved"]


def test_a_nan_in_a_gradient_passes_through_a_backward_kernel(train):
    culprit = train(lambda h: (y := Norm.apply(h)) + (y * 0).sqrt()).culprit
    assert culprit.op.node == "SqrtBackward0"


def test_memory_that_no_kernel_has_written_is_still_found(train):
    assert train(Forgets.apply).culprit.cause == "uninitialised"


def test_the_output_argument_of_a_custom_op_is_not_read(train):
    assert train(lambda h: Attend.apply(h, 1.0)).verdict == "clean"
    assert train(lambda h: (y := Attend.apply(h, 1.0)) + (y * 0).sqrt()).culprit.op.node == "SqrtBackward0"
    assert train(lambda h: Attend.apply(h, 0.0)).culprit.op.name == "nananalyze_tests.attend_backward.default"


def test_a_function_made_of_ops_adds_none(tmp_path):
    x = torch.ones(3, requires_grad=True)
    recorder.record(lambda: Attend.apply(x, 1.0).sum().backward(), tmp_path / "run.h5")
    with Trace(tmp_path / "run.h5") as trace:
        assert not [op.name for op in ops_of(trace.step(0)) if op.name.startswith("function.")]


TRITON = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl
import recorder

@triton.jit
def root_kernel(source, target, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    tl.store(target + places, tl.sqrt(tl.load(source + places)))

def root(x):
    root_kernel[(1,)](x, y := torch.empty_like(x), 8)
    return y

class Root(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: root(x))
    backward = staticmethod(lambda ctx, gradient: gradient)

weight = torch.linspace(-1, 1, 8).requires_grad_()
for name, loss in {
    "healthy": lambda: Root.apply(weight.exp()),
    "through": lambda: Root.apply(weight.log().abs()),
    "inside": lambda: Root.apply(weight * 1),
    "loose": lambda: root(weight.detach()) * weight,
}.items():
    weight.grad = None
    recorder.record(lambda: loss().sum().backward(), f"{name}.h5")
"""


def test_a_real_triton_kernel(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "train.py").write_text(TRITON)
    assert (done := python(tmp_path, "train.py")).returncode == 0, done.stderr
    answers = [answer("first-bad", tmp_path / f"{name}.h5") for name in ("healthy", "through", "inside", "loose")]
    assert all(each["complete"] for each in answers)
    names = [each["culprit"] and each["culprit"]["op"] for each in answers]
    assert names == [None, "aten.log.default", "function.Root.forward", "triton.root_kernel.launch"]
