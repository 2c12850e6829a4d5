import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn

import recorder
from analyzer.findings.replay import replay
from analyzer.reading.trace import Trace
from tests.support.commands import answer, error, run


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "run.h5"


def last(path, op):
    return answer("ops", path, "--op", op)["matches"][-1]["id"]


HALF, SINGLE = torch.tensor([1.0, 300.0]).half(), torch.tensor([0.0, 100.0])


@pytest.mark.parametrize(
    ("step", "op", "cured_by"),
    [
        (lambda: HALF * HALF, "mul", "float32"),
        (lambda: HALF.clone().mul_(HALF), "mul", "float32"),
        (lambda: HALF.exp(), "exp", "float64"),
        (lambda: SINGLE.exp(), "exp", "float64"),
        (lambda: (SINGLE * 1e3).half(), "to_copy", "float32"),
        (lambda: SINGLE / SINGLE, "div", None),
        (lambda: SINGLE.double().log(), "log", None),
        (lambda: SINGLE[:0].mean(), "mean", None),
        (lambda: torch._foreach_mul_([HALF.clone() / 300, HALF.clone()], 300.0), "mul", "float32"),
    ],
)
def test_reproduces_and_says_what_cures_it(path, step, op, cured_by):
    recorder.record(step, path)
    found = answer("replay", path, last(path, op))
    assert (found["reproduced"], found["cured_by"]) == (True, cured_by)


def test_a_result_that_does_not_come_back_is_not_reproduced(path):
    recorder.record(lambda: SINGLE / SINGLE, path)
    with Trace(path) as trace:
        op = trace.op("0:0")
        object.__setattr__(op, "operator", type(op.operator)("aten.mul.Tensor", op.operator.traits))
        found = replay(trace, op)
    assert (found.reproduced, found.reason) == (False, "no inf or nan, where the trace has 1 nan")


def test_a_finite_result_that_differs_is_not_reproduced(path):
    recorder.record(lambda: SINGLE * 1.001, path, save_ops="mul")
    with Trace(path) as trace:
        op = trace.op("0:0")
        assert replay(trace, op).reproduced
        op.arguments["other"] = 1.0
        assert replay(trace, op).reproduced is False


def models():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    yield nn.Sequential(nn.Embedding(5, 8), encoder), torch.randint(5, (2, 3)), {"fused": True}
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.GELU("tanh"), nn.MaxPool2d(2), nn.Upsample(4), nn.Dropout()
    yield nn.Sequential(*layers), torch.randn(2, 2, 6, 6).to(memory_format=torch.channels_last), {"foreach": True}
    yield nn.LSTM(4, 4), torch.randn(3, 2, 4), {}


@pytest.mark.parametrize("index", range(3))
def test_every_op_of_a_training_step_replays(path, index):
    model, batch, options = list(models())[index]
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step():
        model(batch)[0].log_softmax(-1).square().mean().backward()
        optimizer.step()

    recorder.record(step, path, save_ops="*")
    state = torch.get_rng_state()
    with Trace(path) as trace:
        ops = map(trace.step(0).op, range(trace.op_count))
        replays = [replay(trace, op) for op in ops if op.outputs and not op.operator.traits & {"view", "allocates"}]
    assert len(replays) > 20
    assert [(found.op.name, found.reason) for found in replays if not found.reproduced] == []
    assert torch.equal(state, torch.get_rng_state())


def test_over_the_budget_the_witness_is_replayed(path):
    x = torch.full((10_000,), 300.0).half()
    recorder.record(lambda: x * x, path, tensor_budget=1000)
    found = answer("replay", path, "0:0")
    assert (found["reproduced"], found["cured_by"]) == (True, "float32")
    assert "only the one recorded element" in found["remarks"][0]


def test_without_the_inputs_it_names_the_option_that_works(path, tmp_path):
    recorder.record(SINGLE.sum, path)
    found = answer("replay", path, "0:0")
    assert found["reproduced"] is None
    assert "save_ops=['aten.sum']" in found["reason"]
    assert "was not written" in error("replay", path, "0:0", "--script", tmp_path / "repro.py")
    assert "no culprit" in error("replay", path)
    recorder.record(SINGLE.sum, path, save_ops=["aten.sum"])
    assert answer("replay", path, "0:0")["reproduced"]


def test_without_torch_it_says_what_to_install(path):
    recorder.record(lambda: SINGLE / SINGLE, path)
    program = "import sys; sys.modules['torch'] = None; from analyzer.commands import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "replay", path, "0:0"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "pip install torch" in done.stderr


def dropout():
    return torch.empty(64).bernoulli_(0.5)


def twice_through_a_stride():
    column = torch.tensor([[1.0, 0.0], [2.0, 3.0]]).bfloat16()[:, 1]
    return column / column


@pytest.mark.parametrize(
    ("step", "op"),
    [
        (dropout, "bernoulli"),
        (twice_through_a_stride, "div"),
        (lambda: SINGLE.masked_fill(SINGLE == 0, float("-inf")), "masked_fill"),
        (lambda: torch.div(SINGLE, 0.0, rounding_mode="floor"), "div"),
        (lambda: (SINGLE * 1e3).to("cpu", torch.float16), "to_copy"),
        (lambda: (SINGLE + 2j).conj().log(), "log"),
    ],
)
def test_the_script_gives_the_same_result_on_its_own(path, tmp_path, capsys, step, op):
    expected = recorder.record(step, path, save_ops="*")
    script = tmp_path / "repro.py"
    assert run("replay", path, last(path, op), "--script", script).exit_code == 0
    path.unlink()
    assert "analyzer" not in script.read_text()
    (output,) = runpy.run_path(str(script))["outputs"]
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
    assert "output0: " in capsys.readouterr().out


def test_the_script_overwrites_nothing_unasked(path, tmp_path):
    recorder.record(lambda: SINGLE / SINGLE, path)
    (tmp_path / "repro.npz").write_text("mine")
    assert "--force" in error("replay", path, "0:0", "--script", tmp_path / "repro.py")
    assert (tmp_path / "repro.npz").read_text() == "mine"
    assert run("replay", path, "0:0", "--script", tmp_path / "repro.py", "--force").exit_code == 0
