"""What only a real GPU can show. `make test-gpu` runs these."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.support.traces import analyse, ops_of

pytestmark = pytest.mark.gpu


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


def test_a_side_stream_is_measured_in_its_own_order(tmp_path):
    stream = torch.cuda.Stream()
    with recorder.Recorder(tmp_path / "run.h5"), torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        torch.full((1000,), 3.0, device="cuda").square()

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.outputs[0].summary.mean for op in ops_of(trace.step(0))] == [3, 9]


def test_a_tensor_that_another_stream_overwrites_is_measured_first(tmp_path):
    stream = torch.cuda.Stream()
    with recorder.Recorder(tmp_path / "run.h5"):
        x = torch.full((1000,), 3.0, device="cuda")
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(200_000_000)
        with torch.cuda.stream(stream):
            x.mul_(2)

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.outputs[0].summary.mean for op in ops_of(trace.step(0))] == [3, 6]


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
