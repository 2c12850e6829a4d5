"""What only a real GPU can show. `make test-gpu` runs these."""

import runpy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.support.traces import CASES, analyse, ops_of

pytestmark = pytest.mark.gpu


def on_gpu(path):
    """The case's own source with "cuda" for "cpu", as in `autocast` and `GradScaler`."""
    return path.read_text().replace('"cpu"', '"cuda"')


def goes_bad_unrecorded(case):
    """Other kernels and random numbers can cure a case, or spoil a healthy one."""
    step = case["build"]()
    losses = [step() for _ in range(case["STEPS"])]
    return any(isinstance(loss, torch.Tensor) and not loss.isfinite().all() for loss in losses)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_gets_its_answer(path, tmp_path):
    script = tmp_path / path.name
    script.write_text(on_gpu(path))
    was_bad = goes_bad_unrecorded(runpy.run_path(str(path)))
    with torch.device("cuda"):
        case = runpy.run_path(str(script))
        try:
            loss_goes_bad = goes_bad_unrecorded(case)
        except (RuntimeError, TypeError) as error:
            pytest.skip(f"the case itself does not run on a GPU: {error}")
        if was_bad and not loss_goes_bad:
            pytest.skip("the case's loss stays finite here, even unrecorded")
        recorder.record(case["build"](), tmp_path / "run.h5", steps=case["STEPS"])

    finding, expected = analyse(tmp_path / "run.h5"), case["EXPECT"]["verdict"]

    assert (finding.verdict, finding.gaps) == ("bad" if loss_goes_bad else expected, ())
    if expected == "bad":
        assert "# culprit" in path.read_text().splitlines()[finding.culprit.op.location.line - 1]


def training_step(wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU(), nn.Dropout()))).cuda()
    optimizer, forward = torch.optim.AdamW(model.parameters()), wrap(model)

    def step():
        optimizer.zero_grad()
        loss = forward(torch.randn(32, 64, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_a_healthy_step_is_unchanged_and_seldom_waits(tmp_path):
    plain = training_step()
    expected = [plain() for _ in range(3)][-1]
    step = training_step()
    with recorder.Recorder(tmp_path / "run.h5") as recording:
        for number in range(3):
            with warnings.catch_warnings(record=True) as waits:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn" if number == 2 else "default")
                try:
                    with recording.step():
                        loss = step()
                finally:
                    torch.cuda.set_sync_debug_mode("default")

    assert torch.equal(loss, expected)
    assert 1 <= sum("synchronizing" in str(wait.message) for wait in waits) <= 5
    with Trace(tmp_path / "run.h5") as trace:
        products = [op for op in ops_of(trace.step(2)) if op.operator.name == "aten.mm.default"]
    assert products
    assert all(op.phase == "backward" and op.module and "forward(" in op.location.code for op in products)


def test_a_side_stream_is_measured_in_its_own_order(tmp_path):
    stream = torch.cuda.Stream()
    with recorder.Recorder(tmp_path / "run.h5"), torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        torch.full((1000,), 3.0, device="cuda").square()

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.outputs[0].summary.mean for op in ops_of(trace.step(0))] == [3, 9]


def test_a_copy_to_the_host_is_measured_once_it_has_arrived(tmp_path):
    x = torch.full((1000,), 3.0, device="cuda")
    with recorder.Recorder(tmp_path / "run.h5"):
        torch.cuda._sleep(200_000_000)
        copy = x.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        copy.sum()

    with Trace(tmp_path / "run.h5") as trace:
        assert trace.step(0).op(0).outputs[0].summary.mean == 3


def test_a_cuda_graph_is_left_alone_and_noted(tmp_path):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with recorder.Recorder(tmp_path / "run.h5"):
        with torch.cuda.graph(graph):
            x.mul_(2)
        x.sum()
        graph.replay()
        x.sum()

    with Trace(tmp_path / "run.h5") as trace:
        sums = [op.inputs[0].summary.mean for op in ops_of(trace.step(0)) if op.operator.name == "aten.sum.default"]
        assert (sums, ["CUDA graph" in gap for gap in trace.gaps]) == ([1, 2], [True])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_is_recorded_as_regions(tmp_path, mode):
    recorder.record(training_step(lambda model: torch.compile(model, mode=mode)), tmp_path / "run.h5", steps=4)

    with Trace(tmp_path / "run.h5") as trace:
        regions = [op.phase for op in ops_of(trace.step(3)) if op.operator.name == "compiled.region"]
    assert (regions, analyse(tmp_path / "run.h5").verdict) == (["forward", "backward"], "clean")


def test_nccl_numbers_its_collectives(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        recorder.record(training_step(nn.parallel.DistributedDataParallel), tmp_path / "run.h5", steps=3)
    finally:
        dist.destroy_process_group()

    with Trace(tmp_path / "run.h5") as trace:
        numbers = [note.facts["sequence"] for step in trace.steps() for note in step.notes("collective")]
    assert len(numbers) >= 3
    assert (numbers, analyse(tmp_path / "run.h5").verdict) == (sorted(set(numbers)), "clean")
