"""Every way in gives one answer to whether a step did harm."""

import contextlib
import io
import math
import runpy

import pytest
import torch
from torch import nn

import recorder
from tests.support.scripts import CASES, own_settings
from tests.support.traces import analyse, shared_trace

pytestmark = [
    pytest.mark.filterwarnings("ignore", "error::recorder.RecorderWarning"),
    pytest.mark.without_pytest_frames,
]
STEPS = []
CANNOT_BE_HELD_BACK = {"shampoo_eigenvalue_clamped_to_zero"}  # its optimizer needs every gradient
IS_BAD = {"bad": True, "clean": False}
_ERRORS = (RuntimeError, ValueError)


def step_that(does):
    """`does` is "training" for harm that `on_bad` acts on, "other" for harm that it does not, or None."""
    return lambda step: STEPS.append(pytest.param(step, does, id=step.__name__))


def update(optimizer, loss, **backward):
    optimizer.zero_grad()
    loss.backward(**backward)
    optimizer.step()


@step_that(None)
def writes_an_expected_nan_to_a_buffer(model, optimizer, x):
    with recorder.expected():
        model.average.copy_(torch.zeros(4) / 0)
    update(optimizer, model(x).sum())


@step_that(None)
def resets_a_buffer_to_inf(model, optimizer, x):
    update(optimizer, model(x).sum())
    model.average.fill_(math.inf)


@step_that(None)
def returns_a_nan_metric_beside_its_loss(model, optimizer, x):
    out = model(x)
    update(optimizer, loss := out.sum())
    return loss, out.detach()[:0].mean()


@step_that(None)
def returns_a_nan_metric_beside_its_validation_loss(model, optimizer, x):
    with torch.no_grad():
        out = model(x)
        return out.sum(), out[:0].mean()


@step_that(None)
def returns_masked_logits(model, optimizer, x):
    with torch.no_grad():
        return model(x).masked_fill(x > 0, -math.inf)


@step_that("training")
def starts_backward_from_a_vector_with_nan(model, optimizer, x):
    update(optimizer, model(x) + x.log(), gradient=torch.ones(6, 4))


@step_that("training")
def overflows_a_moving_average(model, optimizer, x):
    update(optimizer, model(x).sum())
    model.average.add_(x.abs().sum(0) * 1e38)


@step_that("training")
def returns_a_nan_validation_loss_beside_a_metric(model, optimizer, x):
    with torch.no_grad():
        return nn.functional.mse_loss(model(x[:0]), x[:0]), x.mean()


@step_that("training")
def returns_logits_that_overflowed(model, optimizer, x):
    with torch.no_grad():
        return (model(x) * 1000).exp()


@step_that("other")
def tests_its_loss_and_returns_early(model, optimizer, x):
    loss = model(x.log()).sum()
    if not torch.isnan(loss):
        update(optimizer, loss)


@step_that("other")
def raises_in_sampling(model, optimizer, x):
    torch.multinomial(model(x.log()).softmax(-1), 1)


@step_that("other")
def counts_right_answers_among_nan(model, optimizer, x):
    with torch.no_grad():
        logits = model(x.log())
    return int((logits.argmax(1) == 0).sum().item())


def recorded(step, steps, path, **options):
    with contextlib.suppress(*_ERRORS):
        recorder.record(step, path, steps=steps, **options)
    return analyse(path)


def by_first_bad(step, state, steps, path, **options):
    return recorded(step, steps, path, **options).verdict == "bad"


def by_keep_last(step, state, steps, path):
    return by_first_bad(step, state, steps, path, keep_last=0)


def by_on_bad(step, state, steps, path):
    seen = []
    by_first_bad(step, state, steps, path, on_bad=seen.append)
    return bool(seen)


def by_tape(step, state, steps, path):
    return IS_BAD[recorded(step, steps, path, watch=True).verdict]


def by_on_bad_of_tape(step, state, steps, path):
    seen = []
    by_first_bad(step, state, steps, path, on_bad=seen.append, watch=True)
    return bool(seen)


def watched(step, state, steps, path):
    """One run answers for two ways."""
    seen = []
    with contextlib.suppress(*_ERRORS), recorder.watch(step, path, state=state, on_bad=seen.append) as run:
        for _ in range(steps):
            run()
    return {"by_watch": IS_BAD[analyse(path).verdict], "by_on_bad_of_watch": bool(seen)}


def by_debug_inf_nan(step, state, steps, path):
    file = io.StringIO()
    with contextlib.suppress(*_ERRORS):
        recorder.debug_inf_nan(lambda: [step() for _ in range(steps)][-1], report_every_op_call=False, file=file)
    return any(line.startswith("harm: ") and line != "harm: none" for line in file.getvalue().splitlines())


ALL_HARM = (by_first_bad, by_keep_last, by_tape, by_debug_inf_nan)
HARM_TO_TRAINING = (by_on_bad, by_on_bad_of_tape)


@pytest.mark.parametrize(("step", "does"), STEPS)
def test_every_way_in_agrees(step, does, tmp_path):
    def answer(way):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4), torch.randn(6, 4)
        model.register_buffer("average", torch.zeros(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return way(lambda: step(model, optimizer, x), [model, optimizer], 2, tmp_path / f"{way.__name__}.h5")

    answers = {way.__name__: answer(way) for way in (*ALL_HARM, *HARM_TO_TRAINING)}

    expected = dict.fromkeys(ALL_HARM, does is not None) | dict.fromkeys(HARM_TO_TRAINING, does == "training")
    assert answers == {way.__name__: is_harm for way, is_harm in expected.items()}
    assert answer(watched) == {"by_watch": does is not None, "by_on_bad_of_watch": does == "training"}


def state_of(step):
    """What the step's closure holds that `watch` can rewind; None if it counts its own calls, which none can."""
    held = [cell.cell_contents for cell in step.__closure__]
    if any(hasattr(item, "__next__") or type(item) in (int, dict) or hasattr(item, "fit") for item in held):
        return None
    kinds = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.Tensor)
    return [item for item in held if isinstance(item, kinds)]


@pytest.mark.parametrize("path", sorted((CASES / "first_bad").glob("*.py")), ids=lambda path: path.stem)
def test_every_way_in_agrees_on_the_cases(path, tmp_path):
    case, answers = runpy.run_path(str(path)), {}
    for way in (by_keep_last, by_on_bad, by_debug_inf_nan, by_on_bad_of_tape):
        with own_settings():
            answers[way.__name__] = way(case["build"](), None, case["STEPS"], tmp_path / f"{way.__name__}.h5")
    with own_settings():
        step = case["build"]()
        if path.stem not in CANNOT_BE_HELD_BACK and (state := state_of(step)):
            answers |= watched(step, state, case["STEPS"], tmp_path / "watched.h5")

    assert answers == dict.fromkeys(answers, case["EXPECT"]["verdict"] == "bad")


@pytest.mark.parametrize("path", sorted((CASES / "first_bad").glob("*.py")), ids=lambda path: path.stem)
def test_a_tape_names_the_culprit_of_a_full_recording(path, tmp_path, tmp_path_factory):
    def answer(found):
        op = found.culprit and found.culprit.op
        return found.verdict, found.gaps, op and (op.step, op.phase, op.location, op.module, found.culprit.cause)

    case = runpy.run_path(str(path))
    with own_settings():
        taped = recorded(case["build"](), case["STEPS"], tmp_path / "run.h5", watch=True)
    with own_settings():
        assert answer(taped) == answer(analyse(shared_trace(path, tmp_path_factory)))
