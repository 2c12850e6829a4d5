"""A device's summaries arrive many ops late, which must change neither the run nor the trace."""

import weakref

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from recorder.internals.private import Unobserved
from tests.devices.accelerator import DEVICE, cost_of, gauges
from tests.support.traces import analyse, ops_of

pytestmark = pytest.mark.filterwarnings("error:nananalyze")


def on_device(*numbers):
    return torch.tensor(numbers).to(DEVICE)


def write_unseen(tensor, number):
    """As an extension's kernel does."""
    with Unobserved():
        tensor.data.view(-1)[:1].fill_(number)


def witnesses(path, name):
    with Trace(path) as trace:
        step = trace.step(0)
        op = next(op for op in ops_of(step) if op.operator.name == name)
        found = [[each["number"] for each in note.facts["operands"]] for note in step.notes("witness", op.index)]
        return found, [step.note_about_value("tensor", value.index) is not None for value in op.inputs]


def training_step(device=DEVICE, layers=1, **settings):
    torch.manual_seed(0)
    blocks = (layer for _ in range(layers) for layer in (nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()))
    model = nn.Sequential(*blocks, nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **settings)

    def step():
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def extra_cost(make, path, **options):
    """Of the third step."""
    step = make()
    plain = [cost_of(step) for _ in range(3)][-1]
    with recorder.Recorder(path, **options) as recording:

        def recorded():
            with recording.step():
                step()

        cost = [cost_of(recorded) for _ in range(3)][-1]
    assert analyse(path).verdict == "clean"
    return cost.launches - plain.launches, cost.waits - plain.waits


@pytest.mark.parametrize("watch", [False, True])
def test_a_healthy_run_is_unchanged(tmp_path, watch):
    plain = training_step()
    expected = [plain() for _ in range(3)][-1]

    assert torch.equal(recorder.record(training_step(), tmp_path / "run.h5", steps=3, watch=watch), expected)


@pytest.mark.parametrize("settings", [{"foreach": True}, {"fused": True}], ids=str)
def test_launches_and_waits_do_not_grow_with_the_model(tmp_path, settings):
    small, large = (extra_cost(lambda n=n: training_step(layers=n, **settings), tmp_path / f"{n}.h5") for n in (1, 12))

    assert small == large
    assert large[0] <= 60
    assert large[1] <= 2


def test_backward_ops_on_the_devices_thread_have_their_line_and_module(tmp_path):
    recorder.record(training_step(), tmp_path / "run.h5")

    with Trace(tmp_path / "run.h5") as trace:
        products = [op for op in ops_of(trace.step(0)) if op.operator.name == "aten.mm.default"]
    assert products
    assert all(op.phase == "backward" and op.module and "model(" in op.location.code for op in products)


def test_ops_and_summaries_are_those_of_the_cpu(tmp_path):
    def facts(device):
        x = torch.arange(12.0).view(3, 4).to(device)
        with recorder.Recorder(tmp_path / f"{device}.h5"):
            y = (x * 2).t()
            y[1].neg_()
            y.add_(1).mul_(x.t()).sum(0)
        with Trace(tmp_path / f"{device}.h5") as trace:
            ops = ops_of(trace.step(0))
        values = [[value for value in (*op.inputs, *op.outputs) if value.summary] for op in ops]
        return [op.operator.name for op in ops], [[(v.summary.fingerprint, v.version) for v in op] for op in values]

    assert facts(DEVICE) == facts("cpu")


def test_every_state_of_an_overwritten_tensor_is_summarised(tmp_path):
    with recorder.Recorder(tmp_path / "run.h5"):
        x = torch.full((1,), 10.0, device=DEVICE)
        for _ in range(11):
            x.sub_(1)
        x.log_()

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.outputs[0].summary.max for op in ops_of(trace.step(0))[:-1]] == list(range(10, -2, -1))
    assert witnesses(tmp_path / "run.h5", "aten.log_.default") == ([[-1]], [True])


def test_a_witness_shows_operands_that_were_overwritten_since(tmp_path):
    top, bottom = on_device(1.0, 3.0), on_device(1.0, 0.0)
    with recorder.Recorder(tmp_path / "run.h5"):
        ratio = top / bottom
        for tensor in (top, bottom, ratio):
            tensor.fill_(7)

    assert witnesses(tmp_path / "run.h5", "aten.div.Tensor") == ([[3, 0]], [True, True])


def test_an_overflow_at_the_end_of_a_chain_of_safe_ops_has_its_witness(tmp_path):
    x = on_device(1.0, 2.0**40)
    with recorder.Recorder(tmp_path / "run.h5"):
        x.sum().item()
        x.isnan().any().item()  # its summary is known from here on
        for _ in range(3):
            x.mul_(2.0**40)

    with Trace(tmp_path / "run.h5") as trace:
        (witness,) = trace.step(0).notes("witness")
    assert [operand["number"] for operand in witness.facts["operands"]] == [2.0**120]


def test_a_tensor_is_summarised_before_its_storage_is_freed(tmp_path):
    top, bottom = on_device(1.0, 3.0), on_device(1.0, 0.0)
    with recorder.Recorder(tmp_path / "run.h5"):
        top / bottom
        top.untyped_storage().resize_(0)

    with Trace(tmp_path / "run.h5") as trace:
        assert (trace.step(0).op(0).inputs[0].summary.max, trace.gaps) == (3, ())
    assert witnesses(tmp_path / "run.h5", "aten.div.Tensor") == ([[0]], [False, True])


@pytest.mark.parametrize("written", ["in an earlier step", "after a reader", "after its op", "after an in-place op"])
def test_a_nan_written_unseen_is_blamed_on_no_op(tmp_path, written):
    weight, batch = nn.Parameter(on_device(1.0, 1.0)), on_device(1.0, 1.0)
    with recorder.Recorder(tmp_path / "run.h5") as recording:
        with recording.step():
            (weight * batch).sum().backward()
        with recording.step():
            if written == "after a reader":
                batch.isnan().any().item()
            batch = batch.cos() if written == "after its op" else batch.cos_() if "in-place" in written else batch
            write_unseen(batch, float("nan"))
            (weight * batch).sum().backward()

    op = analyse(tmp_path / "run.h5").culprit.op
    assert (op.phase, op.step) == ("input", 1)


def test_record_stream_is_no_write(tmp_path):
    weight, stream = nn.Parameter(on_device(1.0, 1.0)), torch.accelerator.current_stream()
    with recorder.Recorder(tmp_path / "run.h5"):
        buffer = torch.empty(2, device=DEVICE)
        buffer.record_stream(stream if gauges else torch.cuda.current_stream())
        with Unobserved():
            buffer.fill_(1)
        (weight * buffer).sum().backward()

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.operator.name for op in ops_of(trace.step(0))[:2]] == ["aten.empty.memory_format", "aten.mul.Tensor"]
    assert analyse(tmp_path / "run.h5").verdict == "clean"


def test_a_copy_to_the_host_is_measured_once_it_has_arrived(tmp_path):
    x = torch.full((1000,), 3.0, device=DEVICE)
    with recorder.Recorder(tmp_path / "run.h5"):
        copy = x.to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        copy.sum()

    with Trace(tmp_path / "run.h5") as trace:
        assert trace.step(0).op(0).outputs[0].summary.mean == 3


def test_masks_in_every_layer_cost_no_waits(tmp_path):
    def make(layers):
        weight = nn.Parameter(torch.ones(80, 80, device=DEVICE))
        future = torch.ones(80, 80, dtype=torch.bool).triu(1).to(DEVICE)

        def step():
            y = weight
            for _ in range(layers):
                y = (y.masked_fill(future, -torch.inf) * 0.5).softmax(-1)
            y.sum().backward()

        return step

    assert extra_cost(lambda: make(12), tmp_path / "run.h5")[1] <= 2


@pytest.mark.standin
def test_dropped_tensors_are_held_only_within_the_budget(tmp_path):
    storages, most_alive = [], 0
    with recorder.Recorder(tmp_path / "run.h5", tensor_budget=20 * 4096):
        for _ in range(100):
            storages.append(weakref.ref(torch.ones(1024, device=DEVICE).untyped_storage()))
            most_alive = max(most_alive, sum(storage() is not None for storage in storages))

    assert 10 < most_alive <= 21
    assert not any(storage() for storage in storages)


@pytest.mark.standin
def test_an_op_that_held_tensors_push_out_of_memory_still_runs(tmp_path):
    with recorder.Recorder(tmp_path / "run.h5"):
        torch.ones(1, device=DEVICE).item()
        gauges.limit = gauges.used + (5 << 20)
        for _ in range(4):  # the second call takes the C path
            torch.ones(1 << 20, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(2 << 20, device=DEVICE)

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.outputs[0].summary.mean for op in ops_of(trace.step(0))[2:-1]] == [1] * 4
