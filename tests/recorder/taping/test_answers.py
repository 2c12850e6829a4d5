"""What a watched run says: of its data, of spikes, of steps that no replay shows, and when `on_bad` acts."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import recorder
from tests.support import commands
from tests.support.traces import analyse
from tests.support.training import Training, analyze, batches, notes, step_numbers

BOTH_WAYS = pytest.mark.parametrize("options", [{"watch": True}, {"keep_last": 2}], ids=str)


def fit(features, *, epochs=1, accumulation=1, mixes=False, **loading):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if mixes else nn.Identity(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    loader = DataLoader(TensorDataset(features, torch.arange(len(features))), 8, shuffle=True, **loading)
    seen = {}
    for epoch in range(epochs):
        for number, (x, indices) in enumerate(loader):
            seen |= {(epoch, index): number for index in indices.tolist()}
            (model(x.sqrt()) - 1).square().mean().backward()  # culprit
            if (number + 1) % accumulation == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    return seen


def table(rows=96, **planted):
    features = torch.rand(rows, 4, generator=torch.Generator().manual_seed(1)) + 0.5
    for row, number in planted.items():
        features[int(row[1:]), 2] = number
    return features


@BOTH_WAYS
@pytest.mark.parametrize("loading", [{}, {"num_workers": 2}, {"mixes": True, "accumulation": 3}], ids=str)
@pytest.mark.parametrize("number", [-1.0, math.nan])
def test_the_sample_and_its_batch_are_named(number, loading, options, path):
    features = table(r77=number)
    with recorder.Recorder(path, **options):
        seen = fit(features, **loading)

    answer = analyze("first-bad", path)
    micro_batch = seen[0, 77] % 3 if "accumulation" in loading else None
    assert (answer["samples"], answer["batch"], answer["epoch"]) == ([77], seen[0, 77], 0)
    assert answer["micro_batch"] == micro_batch
    assert f"data: `dataset[77]`, in batch {seen[0, 77]} of epoch 0" in commands.run("first-bad", path).output


@BOTH_WAYS
def test_no_sample_is_named_when_all_are_bad(options, path):
    with recorder.Recorder(path, **options):
        fit(-table())
    answer = analyze("first-bad", path)
    assert (answer["samples"], answer["batch"], len(answer["indices"])) == ([], 0, 8)


@BOTH_WAYS
@pytest.mark.parametrize(
    "shuffle",
    [lambda x: x.flip(0), lambda x: x[torch.randperm(8)], lambda x: x.roll(1, 0), lambda x: x.repeat(1, 2).t()[:, :4]],
)
def test_rows_that_have_moved_name_no_wrong_sample(shuffle, options, path):
    features, model = table(8, r1=-1.0), nn.Linear(4, 1)
    with recorder.Recorder(path, **options):
        for (x,) in DataLoader(TensorDataset(features), 8):
            model(shuffle(x).sqrt()).sum().backward()
    assert analyse(path).samples in ([(1,)] if "watch" in options else [(1,), ()])


@pytest.mark.parametrize("loading", [{}, {"num_workers": 1}], ids=str)
def test_a_spike_is_kept_with_its_op_and_sample_and_is_no_verdict(loading, path, capsys):
    features = table(1600)
    with recorder.Recorder(path, watch=True, on_bad="raise"):
        order = fit(features, **loading)
    late = next(index for (_, index), number in order.items() if number == 150)
    features[late, 2] = 999.0**2
    with recorder.Recorder(path, watch=True, on_bad="raise", overwrite=True):
        fit(features, **loading)

    assert (analyse(path).verdict, capsys.readouterr().err) == ("clean", "")
    (spike,) = analyze("timeline", path)["spikes"]
    assert (spike["step"], spike["samples"], spike["batch"]) == (150, [late], 150)
    assert spike["op"]["op"] == ("aten.sqrt.default" if loading else "aten.stack.default")
    assert f"`dataset[{late}]`" in commands.run("timeline", path).output


def test_a_full_recording_lists_the_op_that_made_a_spike(path):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with recorder.Recorder(path):
        for step in range(110):
            optimizer.zero_grad()
            spread = torch.full((1,), 1e-3 if step == 105 else 1.0)
            model(torch.ones(4) / spread).square().backward()
            optimizer.step()
    (spike,) = analyze("timeline", path)["spikes"]
    assert (spike["step"], spike["op"]["op"]) == (105, "aten.div.Tensor")


@pytest.mark.parametrize("options", [{"watch": True}, {}], ids=str)
def test_above_blames_a_stray_number_and_speaks_of_no_inf(options, path):
    with recorder.Recorder(path, above=100, **options):
        x, model = torch.rand(32, 4), nn.Linear(4, 1)
        nn.init.ones_(model.weight)
        x[20, 1] = 999
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        for rows in x.split(8):
            model(rows).square().mean().backward()
            optimizer.step()
    culprit = analyse(path).culprit
    assert (culprit.kind, culprit.cause) == ("large", "bad-input" if options else "literal")
    assert "a large value" in culprit.explanation and "999" in culprit.evidence[0]


@pytest.mark.parametrize("scaled", [False, True])
def test_raise_comes_before_the_update(scaled, path):
    training = Training(scaled=scaled)
    with pytest.raises(recorder.BadStep, match="step 3 went bad") as raised:  # noqa: SIM117
        with recorder.Recorder(path, watch=True, on_bad="raise"):
            for each in batches(6, bad=[3]):
                training.step(each)
    assert training.is_finite()
    assert "# culprit" in analyse(raised.value.path).culprit.op.location.code


def test_skip_leaves_out_each_bad_update(path):
    training = Training()
    with recorder.Recorder(path, watch=True, on_bad="skip"):
        losses = [training.step(each) for each in batches(8, bad=[2, 3, 6])]
    assert [step for step, loss in enumerate(losses) if math.isnan(loss)] == step_numbers(path) == [2, 3, 6]
    assert training.is_finite()


def test_a_step_that_a_replay_does_not_repeat_is_bad_and_blames_no_line(path):
    clock = itertools.count()

    class Moody(nn.Linear):
        def forward(self, x):
            return super().forward(x) / (next(clock) != 2)

    model = Moody(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recorder.Recorder(path, watch=True):
        for (x,) in DataLoader(TensorDataset(table(40)), 8):
            model(x).sum().backward()
            optimizer.step()

    found = analyse(path)
    assert (found.verdict, found.culprit, found.harm.step, found.data.batch) == ("bad", None, 2, 2)
    (remark,) = found.remarks
    assert all(
        part in remark for part in ("a replay went otherwise", "result of the call at test_answers", "--window 2:3")
    )


def test_other_numbers_in_a_replay_are_a_gap(path):
    clock = itertools.count()
    model = nn.Linear(4, 1)
    model.register_forward_hook(lambda module, args, out: out + next(clock))
    with recorder.Recorder(path, watch=True):
        (model(torch.ones(4)) - 50).log().backward()
    assert "not with the same numbers" in analyse(path).gaps[0]


def test_a_graph_past_the_bound_of_a_tape_is_not_guessed_at(path, monkeypatch):
    monkeypatch.setattr("recorder.taping.taper.MAX_ENTRIES", 10)
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    with recorder.Recorder(path, watch=True):
        state = weight.sqrt()
        for _ in range(100):
            state = state + 1
        state.backward()
        optimizer.step()
    found = analyse(path)
    assert (found.verdict, found.culprit) == ("bad", None)
    assert "longer than a tape" in found.remarks[0] and "--window 0:1" in found.remarks[0]


def test_a_write_too_large_to_undo_is_not_passed_over(path):
    model = nn.Linear(4, 4)
    average = torch.ones(4, 4)
    with recorder.Recorder(path, watch=True, tensor_budget=16):
        model(torch.ones(4)).sum().backward()
        average.mul_(0).div_(average)
    found = analyse(path)
    assert found.verdict == "inconclusive" and "held nan" in found.gaps[0]


def test_checks_go_on_after_an_update_that_raised(path):
    class Fails(torch.optim.SGD):
        def step(self):
            raise LookupError

    model = nn.Linear(4, 1)
    with recorder.Recorder(path, watch=True):
        with pytest.raises(LookupError):
            Fails(model.parameters()).step()
        model(-torch.ones(4)).mul(0).log().backward()  # culprit
    assert "# culprit" in analyse(path).culprit.op.location.code


def test_a_scaler_that_recovers_costs_no_replay(path):
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with recorder.Recorder(path, watch=True):
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(4)).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**20
    assert (analyse(path).verdict, step_numbers(path)) == ("clean", [])


def test_a_healthy_run_leaves_its_losses_and_unclipped_norms(path):
    def points(**options):
        training = Training()
        with recorder.Recorder(path, overwrite=True, **options):
            for each in batches(5, micro_batches=2):
                training.step(each)
        return [(point["loss"], point["gradient_norm"]) for point in analyze("timeline", path)["points"]]

    recorded = points()
    assert points(watch=True) == [pytest.approx(each, rel=1e-4) for each in recorded]
    assert (analyse(path).verdict, analyse(path).ops) == ("clean", 0)


def test_the_history_can_be_read_during_the_run_and_stays_small(path, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("recorder.watching.history.time", SimpleNamespace(monotonic=lambda: next(clock) / 10))
    monkeypatch.setattr("recorder.sink._DRAFT_BYTES", 8_000)
    model, sizes = nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with recorder.Recorder(path, watch=True):
        for step in range(2500):
            model(torch.rand(2)).backward()
            optimizer.step()
            sizes.append(path.stat().st_size)
            if step == 1000:
                torch.empty(0).mean().item()
            if step in (100, 2400):
                steps = [point["step"] for point in analyze("timeline", path)["points"]]
                assert steps[0] == 0 and step - 25 < steps[-1] < step
    assert sum(later < earlier for earlier, later in itertools.pairwise(sizes)) > 2
    assert (len(notes(path, "history")), len(analyse(path).noticed), analyse(path).gaps) == (1, 1, ())


@pytest.mark.parametrize("option", [{"keep_last": 3}, {"window": (1, 2)}, {"every": 2}, {"break_at": "1:2"}])
def test_options_that_choose_steps_are_refused(option, path):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` chooses steps"):
        recorder.Recorder(path, watch=True, **option)
