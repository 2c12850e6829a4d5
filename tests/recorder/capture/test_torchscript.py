"""Scripted and traced models train as they do unrecorded. The JIT optimizes them during their first calls."""

import io

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import Role
from tests.recorder.capture.test_undisturbed import assert_no_gaps
from tests.support.training import analyze

pytestmark = pytest.mark.filterwarnings(
    "error::recorder.RecorderWarning", "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning"
)


class Arithmetic(nn.Module):
    """Tracing turns its numbers into constant tensors."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        rows, width = x.size(0), x.size(1)
        y = self.norm(self.linear(x.log())).view(rows * 2, width // 2) / width**0.5 + width % 3 - 1
        y = (y * 2 + 1.5).half() * 1.5
        return y[: rows - 1].float().softmax(-1) * torch.arange(width // 2) / rows


def saved_and_loaded(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x, check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


COMPILERS = {
    "scripted": lambda model, x: torch.jit.script(model),
    "traced": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "loaded": saved_and_loaded,
}
MODELS = {"arithmetic": Arithmetic, "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16)}


def train(build, compiler, steps=4):
    torch.manual_seed(0)
    x = torch.rand(4, 8) + 1
    model = compiler(build(), x)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def contents(model):
    return [tensor.tolist() for tensor in model.state_dict().values()]


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
def test_training_is_bitwise_equal(tmp_path, build, compiler):
    with recorder.Recorder(tmp_path / "run.h5"):
        recorded = train(build, compiler)
    assert contents(recorded) == contents(train(build, compiler))
    assert_no_gaps(tmp_path / "run.h5")
    assert analyze("first-bad", tmp_path / "run.h5")["culprit"] is None


@pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
def test_the_op_and_the_calling_line_are_named(tmp_path, compiler):
    model = train(Arithmetic, compiler, steps=0)
    recorder.record(lambda: model(-torch.ones(4, 8)).sum(), tmp_path / "run.h5")
    culprit = analyze("first-bad", tmp_path / "run.h5")["culprit"]
    assert "log" in culprit["op"]
    assert "model(-torch.ones" in culprit["location"]["code"]


@pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
def test_parameters_go_by_their_names(tmp_path, compiler):
    model = train(Arithmetic, compiler, steps=0)
    recorder.record(lambda: model(torch.rand(4, 8) + 1).sum().backward(), tmp_path / "run.h5")
    with Trace(tmp_path / "run.h5") as trace:
        names = {mark.name for mark in trace.step(0).marks(Role.GRADIENT)}
    assert names == {"linear.weight", "linear.bias", "norm.weight", "norm.bias"}


@pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
def test_debug_inf_nan(compiler):
    model, file = train(Arithmetic, compiler, steps=0), io.StringIO()
    recorder.debug_inf_nan(lambda: model(torch.rand(4, 8) + 1).sum(), with_grad=True, file=file)
    assert "all values stayed finite" in file.getvalue()
