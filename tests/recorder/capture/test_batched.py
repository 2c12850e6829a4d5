"""The path that GPU tensors take, run on CPU tensors."""

import weakref

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from recorder import stats
from tests.support.traces import CASES, analyse, ops_of, record_case


@pytest.fixture(autouse=True)
def batched(monkeypatch):
    monkeypatch.setenv("NANANALYZE_BATCHED", "1")


@pytest.fixture
def read_backs(monkeypatch):
    """The size of each batch, which on a GPU is one wait."""
    sizes, read_back = [], stats.read_back
    monkeypatch.setattr(stats, "read_back", lambda buffer, count: sizes.append(count) or read_back(buffer, count))
    return sizes


def answer(path):
    finding = analyse(path)
    sources = [finding.culprit, *finding.others] if finding.culprit else []
    harm = finding.harm and (finding.harm.role, finding.harm.name, finding.harm.step)
    blamed = [(each.op.id, each.op.phase, each.op.location, each.kind, each.cause) for each in sources]
    return finding.verdict, finding.gaps, harm, blamed, [op.id for op in finding.path]


def witnesses(path, name):
    with Trace(path) as trace:
        step = trace.step(0)
        op = next(op for op in ops_of(step) if op.operator.name == name)
        found = [[each["number"] for each in note.facts["operands"]] for note in step.notes("witness", op.index)]
        return found, [step.note_about_value("tensor", value.index) is not None for value in op.inputs]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_gets_the_same_answer(path, tmp_path, monkeypatch, read_backs):
    expected = record_case(path, tmp_path / "batched.h5")
    assert read_backs
    monkeypatch.setenv("NANANALYZE_BATCHED", "0")
    record_case(path, tmp_path / "at_once.h5")

    assert answer(tmp_path / "batched.h5") == answer(tmp_path / "at_once.h5")
    assert answer(tmp_path / "batched.h5")[:2] == (expected["verdict"], ())


def training_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_a_healthy_step_waits_a_few_times_and_is_unchanged(tmp_path, read_backs):
    plain = training_step()
    expected = [plain() for _ in range(3)][-1]

    assert torch.equal(recorder.record(training_step(), tmp_path / "run.h5", steps=3), expected)
    assert len(read_backs) <= 3 * 3 < sum(read_backs) / 20


def test_ops_and_summaries_are_those_of_the_plain_path(tmp_path, monkeypatch):
    def facts(path):
        recorder.record(training_step(), path, steps=2)
        with Trace(path) as trace:
            ops = [op for step in trace.steps() for op in ops_of(step)]
        values = [[value for value in (*op.inputs, *op.outputs) if value.summary] for op in ops]
        return [op.operator.name for op in ops], [[(v.summary.fingerprint, v.version) for v in op] for op in values]

    batched = facts(tmp_path / "batched.h5")
    monkeypatch.setenv("NANANALYZE_BATCHED", "0")

    assert batched == facts(tmp_path / "at_once.h5")


def test_a_step_longer_than_the_buffer_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("recorder.capture.ledger.backlog._BATCH_ROWS", 3)
    with recorder.Recorder(tmp_path / "run.h5"):
        x = torch.full((1,), 10.0)
        for _ in range(11):
            x.sub_(1)
        x.log_()

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.outputs[0].summary.max for op in ops_of(trace.step(0))[:-1]] == list(range(10, -2, -1))
    assert witnesses(tmp_path / "run.h5", "aten.log_.default") == ([[-1]], [True])


def test_a_witness_shows_operands_that_were_overwritten_since(tmp_path):
    top, bottom = torch.tensor([1.0, 3.0]), torch.tensor([1.0, 0.0])
    with recorder.Recorder(tmp_path / "run.h5"):
        ratio = top / bottom
        for tensor in (top, bottom, ratio):
            tensor.fill_(7)

    assert witnesses(tmp_path / "run.h5", "aten.div.Tensor") == ([[3, 0]], [True, True])


@pytest.mark.parametrize(
    "spoil", [lambda x: torch._C.TensorBase.numpy(x).fill(7), lambda x: x.untyped_storage().resize_(0)]
)
def test_an_operand_that_changed_unseen_is_left_out(tmp_path, spoil):
    top, bottom = torch.tensor([1.0, 3.0]), torch.tensor([1.0, 0.0])
    with recorder.Recorder(tmp_path / "run.h5"):
        top / bottom
        spoil(top)

    assert witnesses(tmp_path / "run.h5", "aten.div.Tensor") == ([[0]], [False, True])
    assert not analyse(tmp_path / "run.h5").gaps


@pytest.mark.parametrize("same_step", [True, False])
def test_a_nan_written_unseen_is_not_blamed_on_its_reader(tmp_path, same_step):
    weight, batch = nn.Parameter(torch.ones(2)), torch.ones(2)
    memory = batch.numpy()
    with recorder.Recorder(tmp_path / "run.h5") as recording:
        with recording.step():
            (weight * batch).sum().backward()
        with recording.step():
            if same_step:
                batch.sum()
            memory[0] = float("nan")
            (weight * batch).sum().backward()

    op = analyse(tmp_path / "run.h5").culprit.op
    assert (op.phase, op.step) == ("input", 1)


def test_dead_tensors_are_held_only_within_the_budget(tmp_path):
    storages, most_alive = [], 0
    with recorder.Recorder(tmp_path / "run.h5", tensor_budget=10 * 4096):
        for _ in range(50):
            storages.append(weakref.ref(torch.ones(1024).untyped_storage()))
            most_alive = max(most_alive, sum(storage() is not None for storage in storages))

    assert 5 < most_alive <= 10
    assert not any(storage() for storage in storages)


def test_a_scaler_skip_is_noted(tmp_path):
    record_case(next(path for path in CASES if path.stem == "healthy_grad_scaler_recovers"), tmp_path / "run.h5")

    with Trace(tmp_path / "run.h5") as trace:
        notes = [note.facts for step in trace.steps() for note in step.notes("scaler")]
    assert (len(notes), notes[0], notes[-1]["skipped"]) == (8, {"scale": 2.0**17, "skipped": True}, False)
