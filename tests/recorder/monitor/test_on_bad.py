import gc
import math
import runpy

import pytest
import torch
from torch import nn

import recorder
from tests.support import ROOT
from tests.support.training import Training, analyze, batches, step_numbers

CASES = sorted(
    case
    for case in (ROOT / "tests" / "cases" / "first_bad").glob("*.py")
    if "hf_" not in case.name and "lightning" not in case.name  # their imports take seconds
)


def recorded(training, path, data, *, explicit=True, **options):
    with recorder.Recorder(path, **options) as rec:
        for batch in data:
            if explicit:
                with rec.step():
                    training.step(batch)
            else:
                training.step(batch)


def state_of(step):
    held = [cell.cell_contents for cell in step.__closure__]
    held += [cell.cell_contents for item in held for cell in getattr(item, "__closure__", None) or ()]
    kinds = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
    return [item for item in held if isinstance(item, kinds) or getattr(item, "requires_grad", False)]


def goes_bad(run):
    try:
        run()
    except recorder.BadStep:
        return True
    return False


@pytest.mark.without_pytest_frames
@pytest.mark.parametrize("source", CASES, ids=lambda source: source.stem)
def test_fires_on_faulty_programs_only(path, source):
    case = runpy.run_path(str(source))

    def watch():
        step = case["build"]()
        with recorder.watch(step, path, state=[*state_of(step), torch.zeros(1)]) as run:
            for _ in range(case["STEPS"]):
                run()

    is_faulty = case["EXPECT"]["verdict"] == "bad"
    assert goes_bad(lambda: recorder.record(case["build"](), path, case["STEPS"], on_bad="raise")) == is_faulty
    if source.stem == "second_order_solver_at_sigma_zero":  # its inf cannot be looked into, since it counts its calls
        assert (goes_bad(watch), analyze("first-bad", path)["verdict"]) == (False, "inconclusive")
    else:
        assert goes_bad(watch) == is_faulty


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("setup", [{}, {"scaled": True}, {"scaled": True, "fused": True}])
def test_raise_comes_after_sealing_and_before_the_update(path, explicit, setup):
    training = Training(**setup)
    with pytest.raises(recorder.BadStep, match="step 3 went bad: the loss is nan"):
        recorded(training, path, batches(6, [3]), explicit=explicit, on_bad="raise")
    assert training.is_finite()
    assert step_numbers(path) == [0, 1, 2, 3]
    assert analyze("first-bad", path)["culprit"]["location"]["code"].endswith("# culprit")


def test_scaler_still_unscales_after_a_raise_from_inside_its_step(path):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.amp.GradScaler("cpu")

    def step(size):
        optimizer.zero_grad()
        scaler.scale((weight * size).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(recorder.BadStep):
        recorder.record(lambda: step(100.0), path, on_bad="raise", above=10)
    step(1.0)
    assert weight.item() == -1.0


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("bad", [0, 3])
def test_skip_leaves_weights_and_buffers_as_they_were(path, explicit, bad):
    reference = Training()
    for batch in batches(bad):
        reference.step(batch)
    training = Training()
    recorded(training, path, batches(bad + 1, [bad]), explicit=explicit, on_bad="skip")
    assert training.everything()[0][:-1] == reference.everything()[0][:-1]


def test_continue_says_so_once(path, capsys):
    training = Training()
    recorded(training, path, batches(8, [2]))
    assert not training.is_finite()
    assert capsys.readouterr().err.count("went bad") == 1


@pytest.mark.parametrize("steps", [2, 4])
def test_raise_without_optimizer_or_explicit_steps(path, steps):
    model = nn.Linear(2, 1)
    gc.collect()
    with pytest.raises(recorder.BadStep, match="step 1 "), recorder.Recorder(path, on_bad="raise"):
        for x in [1.0, math.nan, 1.0, 1.0][:steps]:
            model(torch.full((2,), x)).sum().backward()
    assert analyze("info", path)["state"] == "sealed"


def test_nan_metric_and_repaired_gradient_are_no_harm(path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        loss = (model(torch.ones(2)) * 0).sqrt().sum()
        loss.backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_()
        optimizer.step()
        return loss, math.nan

    assert not goes_bad(lambda: recorder.record(step, path, 2, on_bad="raise"))
    with recorder.watch(step, path, state=[model, optimizer]) as run:
        assert not goes_bad(run)
