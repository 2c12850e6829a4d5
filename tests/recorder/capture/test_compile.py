"""Real Inductor, with as few graphs as will do: each takes seconds to compile."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import recorder
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import OperandFlag, Role
from tests.support.traces import analyse, ops_of

pytestmark = pytest.mark.stays_compiled


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (x * self.gain).sqrt().sum()


class Training:
    def __init__(self):
        self.model = Root()
        self.compiled = torch.compile(self.model, fullgraph=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.update = torch.compile(lambda: self.optimizer.step())

    def reset(self, gain=1.0):
        self.model.load_state_dict({"gain": torch.full((4,), gain), "calls": torch.zeros(())})

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.compiled(x)  # the call
        loss.backward()
        self.update()  # the update


@pytest.fixture(scope="module")
def warm():
    with torch._inductor.config.patch(compile_threads=1):
        training = Training()
        training.step(torch.ones(4))
        yield training
    torch._dynamo.reset()


@pytest.fixture(params=["0", "1"], ids=["at once", "batched"])
def training(warm, request, monkeypatch):
    monkeypatch.setenv("NANANALYZE_BATCHED", request.param)
    warm.reset()
    return warm


def record(training, path, *batches):
    batches = [torch.full((4,), batch) if isinstance(batch, float) else batch for batch in batches]
    with recorder.Recorder(path):
        for batch in batches:
            training.step(batch)
    return path


def regions(path):
    with Trace(path) as trace:
        return [[op for op in ops_of(step) if op.operator.name == "compiled.region"] for step in trace.steps()]


def test_compiled_code_stays_compiled_and_gives_the_same_bits(training, tmp_path):
    from torch._inductor.output_code import CompiledFxGraph

    graphs, call = counters["stats"]["unique_graphs"], CompiledFxGraph.__call__
    batches = torch.rand(3, 4).add(1).unbind()
    with torch._dynamo.config.patch(error_on_recompile=True):
        paths = [record(training, tmp_path / f"{index}.h5", batch) for index, batch in enumerate(batches)]
        recorded = training.model.gain.detach().clone()
        training.reset()
        with torch.profiler.profile() as profile:
            for batch in batches:
                training.step(batch)

    assert torch.equal(training.model.gain, recorded)
    assert sum("Call CompiledFxGraph" in event.name for event in profile.events()) == 9
    assert (counters["stats"]["unique_graphs"], CompiledFxGraph.__call__) == (graphs, call)
    for path in paths:
        assert [[op.phase for op in step] for step in regions(path)] == [["forward", "backward", "optimizer"]]
        assert analyse(path).verdict == "clean"


@pytest.mark.parametrize(("bad", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_nan_is_attributed_to_its_line_under_the_call(training, tmp_path, bad, phase):
    op = analyse(record(training, tmp_path / "run.h5", 1.0, bad)).culprit.op

    assert (op.step, op.phase, op.location.code) == (1, phase, "return (x * self.gain).sqrt().sum()")
    call = "loss = self.compiled(x)  # the call" if phase == "forward" else "loss.backward()"
    assert [frame.code for frame in op.stack if frame.origin == "user"][-2] == call


def test_a_region_that_only_carries_a_nan_is_not_blamed(training, tmp_path):
    with recorder.Recorder(tmp_path / "run.h5"):
        training.step(torch.full((4,), -1.0).log())

    assert analyse(tmp_path / "run.h5").culprit.op.operator.name == "aten.log.default"


def test_what_a_kernel_writes_in_place_is_measured_anew(training, tmp_path):
    steps = regions(record(training, tmp_path / "run.h5", 1.0, 1.0))

    def written(op, name):
        pairs = zip(op.outputs, op.output_flags, strict=True)
        return next(value for value, flags in pairs if value.name == name and flags & OperandFlag.WRITTEN)

    assert [written(step[0], "calls").summary.mean for step in steps] == [1, 2]
    assert written(steps[1][2], "gain").summary.mean == training.model.gain[0].item() < 1
    assert steps[1][2].location.code.endswith("# the update")


def test_a_parameter_written_unseen_is_not_blamed_on_the_region(training, tmp_path):
    with recorder.Recorder(tmp_path / "run.h5"):
        training.step(torch.ones(4))
        x = torch.ones(4)
        training.model.gain.detach().numpy()[0] = float("nan")
        training.step(x)

    culprit = analyse(tmp_path / "run.h5").culprit
    assert (culprit.op.phase, culprit.op.step, culprit.value.name) == ("input", 1, "gain")


def test_the_passes_that_a_compiler_traces_are_not_the_runs(tmp_path):
    model = nn.Linear(3, 3)

    @torch.compile(backend="aot_eager")
    def loss_of(x):
        y = model(x)
        return (y + 1).sum() if y.sum() > 0 else (y - 1).sum()

    recorder.record(lambda: loss_of(torch.ones(2, 3)).backward(), tmp_path / "run.h5")
    with Trace(tmp_path / "run.h5") as trace:
        assert trace.gaps == ()
        assert len(trace.step(0).marks(Role.ROOT)) == 1


def test_a_node_that_no_op_made_is_recorded(tmp_path):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, gradient: 2 * gradient))

    def step():
        x = torch.ones(3, requires_grad=True)
        (gradient,) = torch.autograd.grad(Doubled.apply(x).square().sum(), x, create_graph=True)
        gradient.sum().backward()

    with pytest.raises(RuntimeError, match="differentiate twice"):
        recorder.record(step, tmp_path / "run.h5")
    with Trace(tmp_path / "run.h5") as trace:
        assert not trace.gaps
