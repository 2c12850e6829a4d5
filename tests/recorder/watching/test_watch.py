import copy
import math
import pickle
import struct

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from recorder.watching.history import OLDER_STEPS, RECENT_STEPS, History
from tests.support.training import Training, analyze, batches, notes, step_numbers

SETUPS = [{}, {"scaled": True}, {"scaled": True, "fused": True}]


def watched(training, path, data, **options):
    with recorder.watch(training.step, path, state=training.state, **options) as step:
        return [step(batch) for batch in data]


def plain(data, **setup):
    training = Training(**setup)
    for batch in data:
        training.step(batch)
    return training.everything()


def regression(optimizer=torch.optim.SGD, dtype=torch.float32, loss_of=lambda output: output.square().mean()):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).to(dtype)
    update = optimizer(model.parameters(), lr=0.01)

    def step(x):
        update.zero_grad()
        loss = loss_of(model(x.to(dtype)).float())
        loss.backward()
        update.step()
        return loss

    return step, [model, update]


@pytest.mark.parametrize(("scaled", "micro_batches"), [(False, 1), (True, 2)])
def test_bad_batch_at_step_333(path, scaled, micro_batches):
    training = Training(scaled=scaled)
    with pytest.raises(recorder.BadStep, match=r"step 333 went bad: the loss is nan.*\nnext: nananalyze first") as bad:
        watched(training, path, batches(340, [333], micro_batches))
    assert training.is_finite()
    assert (bad.value.step, bad.value.role, bad.value.path) == (333, "loss", path)
    assert str(pickle.loads(pickle.dumps(bad.value))) == str(bad.value)  # as it leaves a worker process
    assert analyze("info", path)["state"] == "sealed"
    assert step_numbers(path) == [333]
    culprit = analyze("first-bad", path)["culprit"]
    assert culprit["step"] == 333
    assert culprit["location"]["code"].endswith("# culprit")
    (history,) = notes(path, "history")
    assert history["steps"] == list(range(334))
    assert history["parameters"] == [name for name, _ in training.model.named_parameters()]
    assert len(analyze("timeline", path)["points"]) == 334


@pytest.mark.parametrize("setup", SETUPS)
def test_skip_equals_a_run_without_those_batches(path, setup):
    data = batches(24, [0, 7, 8, 15], micro_batches=2)
    expected = plain([batch for place, batch in enumerate(data) if place not in (0, 7, 8, 15)], **setup)
    training = Training(**setup)
    losses = watched(training, path, data, on_bad="skip")
    assert training.everything() == expected
    assert [place for place, loss in enumerate(losses) if math.isnan(loss)] == step_numbers(path) == [0, 7, 8, 15]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("bad", [[], [4]])
def test_continue_equals_an_unwatched_run(path, setup, bad):
    expected = plain(batches(12, bad), **setup)
    training = Training(**setup)
    watched(training, path, batches(12, bad), on_bad="continue")
    assert training.everything() == expected
    assert step_numbers(path) == bad


def test_scaler_and_optimizer_that_state_lacks_are_rewound_too(path):
    data = batches(6, [3])
    expected = plain(data[:3] + data[4:], scaled=True)
    training = Training(scaled=True)
    training.state = [training.model, training.scheduler]
    watched(training, path, data, on_bad="skip")
    assert training.everything() == expected


def test_rerun_draws_the_same_dropout_and_gets_the_same_batch(path):
    seen = []
    inner, state = regression()

    def step(batch):
        x = batch.pop("x").mul_(2)
        seen.append((x.tolist(), nn.functional.dropout(torch.ones(64)).tolist()))
        return inner(x.sqrt())

    with pytest.raises(recorder.BadStep), recorder.watch(step, path, state=state) as run:
        run({"x": torch.tensor([[1.0, -2.0, 3.0]])})
    assert len(seen) == 2
    assert seen[0] == seen[1]
    with Trace(path) as trace:
        saved = trace.step(0).notes("tensor")[0]
        assert torch.frombuffer(bytearray(saved.data()), dtype=torch.float32).tolist() == [1, -2, 3]
        assert trace.step(0).notes("name")[0].facts["name"] == "batch['x']"


def test_skip_does_not_repeat_bad_random_numbers_for_ever(path):
    inner, state = regression()
    with recorder.watch(lambda: inner((torch.rand(1, 3) - 0.1).log()), path, state=state, on_bad="skip") as step:
        losses = [step().item() for _ in range(30)]
    assert math.isfinite(losses[[math.isnan(loss) for loss in losses].index(True) + 3])


def test_above_catches_a_finite_spike(path):
    step, state = regression()
    with (
        pytest.raises(recorder.BadStep, match=r"over the limit.*\nnext: nananalyze first-bad \S+$") as bad,
        recorder.watch(step, path, state=state, above=1e6, first_step=100) as run,
    ):
        for size in (1, 2, 1e5):
            run(torch.full((2, 3), size))
    assert (bad.value.step, bad.value.kind) == (102, "large")
    assert analyze("first-bad", path, "--above", 1e6)["culprit"]["step"] == 102
    assert analyze("first-bad", path) == analyze("first-bad", path, "--above", 1e6)


def test_saved_state_resumes_the_run(path):
    training = Training(scaled=True)
    with pytest.raises(recorder.BadStep, match=r"run\.state\.npz"):
        watched(training, path, batches(9, [7]), save_state=True)
    expected = training.everything()
    resumed = Training(scaled=True)
    for item, saved in zip(resumed.state, recorder.load_state(path.with_name("run.state.npz")), strict=True):
        item.load_state_dict(saved)
    assert resumed.everything()[0][:-1] == expected[0][:-1]
    assert resumed.everything()[1] == expected[1]
    with pytest.raises(recorder.TraceError, match="as a saved state"):
        recorder.load_state(path)


def test_harm_by_the_update_is_named_and_its_option_records_it(path):
    for options in ({"on_bad": "skip"}, {"window": (0, 1), "overwrite": True}):
        step, state = regression(torch.optim.Adam, torch.float16)
        with (
            pytest.raises(recorder.BadStep, match="parameter `weight`") as bad,
            recorder.watch(step, path, state=state, **options) as run,
        ):
            run(torch.tensor([[1.0, 1.0, 1e-4]]))
        if "on_bad" in options:
            assert "window=(0, 1)" in str(bad.value)
            assert [(note["cause"], note["name"]) for note in notes(path, "unreproduced")] == [("update", "weight")]
            assert analyze("first-bad", path)["harm"]["name"] == "weight"
    assert analyze("first-bad", path)["culprit"]["phase"] == "optimizer"


def test_overflowing_optimizer_state_is_noticed(path):
    step, state = regression(torch.optim.Adam, loss_of=torch.sum)
    with pytest.raises(recorder.BadStep, match="exp_avg_sq of weight"), recorder.watch(step, path, state=state) as run:
        run(torch.full((1, 3), 1e25))


def test_harm_between_calls_is_called_earlier(path):
    step, state = regression()
    with pytest.raises(recorder.BadStep), recorder.watch(step, path, state=state, on_bad="skip") as run:
        run(torch.ones(1, 3))
        state[0].bias.data.fill_(math.nan)
        run(torch.ones(1, 3))
    assert [(note["cause"], note["name"]) for note in notes(path, "unreproduced")] == [("earlier-step", "bias")]


def test_rerun_that_stays_finite_is_a_finding(path):
    glitches = [math.nan]
    step, state = regression(loss_of=lambda output: output.sum() * (glitches.pop() if glitches else 1))
    with pytest.raises(recorder.BadStep, match="hardware"), recorder.watch(step, path, state=state) as run:
        run(torch.ones(1, 3))
    assert [note["cause"] for note in notes(path, "unreproduced")] == ["nondeterministic"]
    assert analyze("first-bad", path)["verdict"] == "bad"


def test_rerun_that_raises_leaves_a_gap_and_training_goes_on(path):
    factors = [math.nan]
    step, state = regression(loss_of=lambda output: output.sum() * factors.pop())
    with recorder.watch(step, path, state=state, on_bad="skip") as run:
        run(torch.ones(1, 3))
    assert state[0].weight.isfinite().all()
    assert "IndexError" in notes(path, "gap")[0]["message"]


@pytest.mark.parametrize("miscompiles", [False, True])
def test_compiled_step_is_rerun_eagerly(path, miscompiles):
    compiled_runs = []

    def backend(graph, examples):
        def run(*inputs):
            compiled_runs.append(1)
            return [output * math.nan if miscompiles else output for output in graph(*inputs)]

        return run

    torch._dynamo.reset()
    step, state = regression(loss_of=torch.compile(lambda output: (output * 0 - 1).abs().sum(), backend=backend))
    x = torch.ones(1, 3) if miscompiles else torch.full((1, 3), math.inf)
    with recorder.watch(step, path, state=state, on_bad="skip") as run:
        run(x)
        before = len(compiled_runs)
        run(torch.ones(1, 3))
        assert len(compiled_runs) > before
    assert {note["cause"] for note in notes(path, "unreproduced")} == ({"compiled-only"} if miscompiles else set())
    with Trace(path) as trace:
        assert "aten.abs.default" in {trace.step(0).op(index).name for index in range(len(trace.step(0)))}


@pytest.mark.parametrize("scaled", [False, True])
def test_whole_step_compiled(path, scaled):
    torch._dynamo.reset()
    model = nn.Linear(3, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=scaled)

    @torch.compile(backend="eager")
    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x.log()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(recorder.BadStep), recorder.watch(step, path, state=[model, optimizer, scaler]) as run:
        for x in (2.0, 2.0, -1.0):
            run(torch.full((1, 3), x))
    assert model.weight.isfinite().all()
    assert analyze("first-bad", path)["culprit"]["op"] == "aten.log.default"


def test_scaler_that_never_recovers(path):
    model = nn.Linear(3, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        scaler.scale((model(torch.ones(3)) * 0).sqrt().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with (
        pytest.raises(recorder.BadStep, match=r"step 29 .* loss scale"),
        recorder.watch(step, path, state=[model, optimizer, scaler]) as run,
    ):
        for _ in range(40):
            run()
    assert analyze("first-bad", path)["verdict"] == "bad"
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(recorder.BadStep, match=r"step 29 .* loss scale"):
        recorder.record(step, path, steps=40, on_bad="raise")


def test_average_and_update_by_hand_are_rewound(path):
    model = nn.Linear(3, 1)
    average = copy.deepcopy(model)

    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        for parameter, mean in zip(model.parameters(), average.parameters(), strict=True):
            parameter.data -= 0.1 * parameter.grad
            mean.data.lerp_(parameter.data, 0.1)

    before = [part.weight.tolist() for part in (model, average)]
    with recorder.watch(step, path, state=[model, average], on_bad="skip") as run:
        run(torch.full((3,), math.nan))
    assert [part.weight.tolist() for part in (model, average)] == before


def test_function_decides(path):
    seen = []
    training = Training()
    with pytest.raises(recorder.BadStep, match="step 4"):
        watched(
            training,
            path,
            batches(6, [2, 4]),
            on_bad=lambda bad: seen.append(bad.step) or ("skip", "raise")[bad.step > 2],
        )
    assert seen == [2, 4]
    assert training.is_finite()


def test_watching_goes_on_when_the_program_catches_the_error(path):
    training, caught = Training(), []
    with recorder.watch(training.step, path, state=training.state) as step:
        for batch in batches(6, [1, 4]):
            try:
                step(batch)
            except recorder.BadStep as bad:
                caught.append((bad.path.name, step_numbers(bad.path)))
    assert caught == [("run.h5", [1]), ("run.from2.h5", [4])]
    assert training.is_finite()


class Notes(list):
    def replace_drafts(self, kind, notes, are_drafts):
        self += [(facts["steps"], data) for facts, data in notes]


def test_history_is_bounded_and_spans_the_run():
    history = History(written := Notes(), seconds_between_saves=math.inf)
    for step in range(20_000):
        history.add(step, 1.0, {"weight": 1.0})
    history.settle()
    ((steps, _),) = written
    assert len(steps) <= RECENT_STEPS + OLDER_STEPS
    assert steps[-RECENT_STEPS:] == list(range(20_000 - RECENT_STEPS, 20_000))
    assert max(later - earlier for earlier, later in zip([0, *steps], steps, strict=False)) <= 64


def test_history_keeps_a_norm_beyond_float32_as_inf():
    history = History(written := Notes(), seconds_between_saves=math.inf)
    history.add(0, 1.0, {"weight": 1e300, "bias": 0.5})
    history.settle()
    assert written == [([0], struct.pack("<2f", math.inf, 0.5))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": nn.Linear(1, 1)}, "must be a list"),
        ({"state": []}, "must hold the model"),
        ({"state": [nn.Linear(1, 1), iter([])]}, r"`state\[1\]` \(list_iterator\) cannot be rewound"),
        ({"abov": 1}, "did you mean `above`"),
        ({"on_bad": "ignore"}, "must be one of"),
        ({"above": math.nan}, "more than 0"),
        ({"break_at": 12}, "op id"),
        ({"window": (5, 5)}, "at least 6"),
        ({"max_bytes": 10}, "at least"),
        ({"keep_last": 3}, "use a Recorder"),
    ],
)
def test_bad_input_fails_before_any_step(path, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recorder.watch(print, path, **{"state": [nn.Linear(1, 1)]} | changes)
    assert not path.exists()


def test_misuse_is_explained(path):
    step, state = regression()
    with recorder.watch(step, path, state=state) as run:
        with pytest.raises(TypeError, match="`x` is an iterator"):
            run(iter([]))
        with pytest.raises(RuntimeError, match="cannot be nested"):
            recorder.record(print, path)
    with pytest.raises(RuntimeError, match="not watching"):
        run(torch.ones(3))
    with recorder.Recorder(path), pytest.raises(RuntimeError, match="cannot be nested"):
        recorder.watch(step, path, state=state).__enter__()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_loader_workers_record_nothing(path, start_method):
    data = torch.ones(4, 3)
    data[3] = math.nan
    loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=start_method)
    step, state = regression()
    with recorder.watch(step, path, state=state, on_bad="skip") as run:
        for batch in loader:
            run(batch)
    assert list(path.parent.iterdir()) == [path]
    assert step_numbers(path) == [3]
