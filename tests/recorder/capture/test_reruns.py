"""Faults inside real Inductor regions, found by running their graphs again."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import recorder
from analyzer.reading.trace import Trace
from tests.support import commands
from tests.support.traces import analyse, ops_of

pytestmark = [pytest.mark.stays_compiled, pytest.mark.filterwarnings("ignore", "error::recorder.RecorderWarning")]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("left", torch.full((8,), 2.0))


class AfterAMask(Model):
    def forward(self, x):
        shares = self.linear(x).masked_fill(x > 1, -torch.inf).softmax(-1)
        return torch.log(shares - 0.05).sum()  # culprit


class BesideAHarmlessRoot(Model):
    def forward(self, x):
        hidden = self.linear(x).tanh()
        harmless = hidden.relu().sqrt()
        distance = (hidden - hidden[:1]).square().sum(-1).sqrt()  # culprit
        return distance.sum() + harmless.sum()


class InADonatedBuffer(Model):
    def forward(self, x):
        hidden = self.linear(x).sin() @ self.linear.weight
        hidden = (hidden * (x > 0)).abs() @ torch.eye(8)
        return hidden.pow(0.5).sum()  # culprit


class ByAMutatedBuffer(Model):
    def forward(self, x):
        self.left.sub_(1)
        return (self.linear(x) / self.left).sum()  # culprit


class AfterDropout(Model):
    def forward(self, x):
        kept = F.dropout((self.linear(x) + torch.randn_like(x)).exp(), 0.2)
        return kept.log().sum()  # culprit


class OnlyCompiled(Model):
    def forward(self, x):
        half = x.bfloat16()
        return (self.squares - half * half).sqrt().sum() + self.linear(x).sum()


class OverflowsOnlyOpByOp(Model):
    def forward(self, x):
        half = (x.abs() + 300).half()
        ratio = (half * half / half).float()
        return (ratio * x).log().sum() + self.linear(x).sum()


class ReturnsAMask(Model):
    def forward(self, x):
        return self.linear(x).masked_fill(x > 1, -torch.inf)


@pytest.fixture(autouse=True)
def _compiles_alone():
    with torch._inductor.config.patch(compile_threads=1):
        yield
    torch._dynamo.reset()


def run(kind, path, **options):
    """The second call is recorded, and must leave what it leaves unrecorded, with nothing compiled anew."""
    compiled = torch.compile(model := kind(), dynamic=kind is BesideAHarmlessRoot, fullgraph=True)

    def outcome(context):
        torch.manual_seed(1)
        model.load_state_dict(kind().state_dict())
        x = torch.randn(6, 8)
        model.squares = x.bfloat16() * x.bfloat16()
        compiled(x).backward()
        model.zero_grad()
        graphs = counters["stats"]["unique_graphs"], counters["inductor"].copy()
        with context:
            compiled(x).backward()  # the call
        assert graphs == (counters["stats"]["unique_graphs"], counters["inductor"])
        state = (*(each.grad for each in model.parameters()), *model.buffers(), torch.get_rng_state())
        return [each.numpy().tobytes() for each in state]

    assert outcome(torch.enable_grad()) == outcome(recorder.Recorder(path, **options))
    return analyse(path)


@pytest.mark.parametrize(
    ("kind", "phase", "cause"),
    [
        (AfterAMask, "forward", "log-of-negative"),
        (BesideAHarmlessRoot, "backward", "division-by-zero"),
        (InADonatedBuffer, "backward", "division-by-zero"),
        (ByAMutatedBuffer, "forward", "division-by-zero"),
        (AfterDropout, "forward", "log-of-zero"),
    ],
)
@pytest.mark.parametrize("batched", ["0", "1"], ids=["at once", "batched"])
def test_the_line_inside_is_named(kind, phase, cause, batched, tmp_path, monkeypatch):
    monkeypatch.setenv("NANANALYZE_BATCHED", batched)
    found = run(kind, path := tmp_path / "run.h5")

    culprit, op = found.culprit, found.culprit.op
    assert (op.phase, culprit.cause, op.is_rerun, found.gaps) == (phase, cause, True, ())
    assert op.location.code.endswith("# culprit")
    assert "run again op by op" in " ".join(culprit.evidence)
    assert commands.answer("replay", path)["reproduced"] is True
    assert commands.answer("show", path, op.id)["rerun"] is True
    assert "culprit" in commands.run("graph", path).output


def test_a_nan_of_the_kernels_own_gets_a_script(tmp_path, capsys):
    culprit = run(OnlyCompiled, tmp_path / "run.h5").culprit
    assert (culprit.cause, culprit.op.location.code.endswith("# the call")) == ("compiled-only", True)
    assert "`run.repro.py`" in culprit.remedy and "self.squares" not in (tmp_path / "run.repro.py").read_text()
    with pytest.raises(SystemExit, match="True"):
        runpy.run_path(str(tmp_path / "run.repro.py"), run_name="__main__")
    assert "inf or nan: 0 eagerly" in capsys.readouterr().out


def test_a_watched_step_that_is_healthy_eagerly_is_replayed_compiled(tmp_path):
    assert run(OnlyCompiled, tmp_path / "run.h5", watch=True).culprit.cause == "compiled-only"


def test_an_overflow_in_16_bits_is_hedged(tmp_path):
    culprit = run(OverflowsOnlyOpByOp, tmp_path / "run.h5").culprit
    assert culprit.cause == "overflow" and "the blame may lie with a later op" in " ".join(culprit.evidence)


def test_without_room_for_its_inputs_the_region_is_named(tmp_path):
    culprit = run(ByAMutatedBuffer, tmp_path / "run.h5", tensor_budget=16).culprit
    assert (culprit.cause, culprit.op.location.code.endswith("# the call")) == ("compiled-region", True)
    assert "more than `tensor_budget`" in culprit.explanation


def test_a_mask_that_leaves_a_region_is_run_again_once_and_is_no_harm(tmp_path):
    compiled, x = torch.compile(ReturnsAMask()), torch.linspace(0, 2, 8)
    with torch.no_grad():
        recorder.record(lambda: compiled(x).tolist(), tmp_path / "run.h5", steps=6)
    assert analyse(tmp_path / "run.h5").verdict == "clean"
    with Trace(tmp_path / "run.h5") as trace:
        assert [any(op.is_rerun for op in ops_of(step)) for step in trace.steps()] == [True] + [False] * 5


def test_a_cached_graph_gets_this_programs_lines(tmp_path):
    source = "def loss(x):\n    shifted = x - 7.25\n    return shifted.log().sum()\n"
    for name, blank_lines in (("first.py", 0), ("second.py", 3)):
        torch._dynamo.reset()
        counters.clear()
        script = tmp_path / name
        script.write_text(
            "\n" * blank_lines
            + source
            + "import torch\ntorch.compile(loss)(torch.ones(3, requires_grad=True)).backward()\n"
        )
        with recorder.Recorder(tmp_path / "run.h5"):
            runpy.run_path(str(script))
        location = analyse(tmp_path / "run.h5").culprit.op.location
        assert (location.file, location.line) == (str(script), 3 + blank_lines)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(("kind", "phase"), [(AfterAMask, "forward"), (BesideAHarmlessRoot, "backward")])
def test_other_backends_give_their_ops_the_programs_lines(kind, phase, backend, tmp_path):
    torch.manual_seed(1)
    compiled = torch.compile(kind(), backend=backend)
    recorder.record(lambda: compiled(torch.randn(6, 8)).backward(), tmp_path / "run.h5")
    op = analyse(tmp_path / "run.h5").culprit.op
    assert (op.phase, op.location.code.endswith("# culprit"), op.is_rerun) == (phase, True, False)
    assert "GraphModule" not in (op.module or "")
