import contextlib

import pytest
import torch

import recorder
from tests.frameworks.zero import BACKWARD_FAULT, FORWARD_FAULT, Training, batches
from tests.support.processes import steps_in
from tests.support.traces import analyse
from tests.support.ways import blamed, in_every_way, train

pytestmark = pytest.mark.usefixtures("one_rank")
at_every_stage = pytest.mark.parametrize("stage", range(4))
in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def unrecorded(training, data):
    for batch in data:
        training.step(batch)
    return training.everything()


def assert_blames(answer, way, stage, expected):
    assert answer.verdict == "bad"
    if (way, stage) == ("taped", 3):
        assert answer.culprit is None and "ZeRO stage 3" in " ".join(answer.remarks)
    else:
        assert blamed(answer) == expected


@in_every_way
@at_every_stage
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_skipped_overflows_are_healthy(way, stage, micro_batches, path, capsys):
    data, training = batches(10 * micro_batches, huge=[0]), Training(stage, micro_batches=micro_batches)

    answer = train(way, training.step, training.state, data, path)

    assert 0 < training.engine.skipped_steps < 10
    assert (answer.verdict, answer.gaps) == ("clean", ())
    assert "went bad" not in capsys.readouterr().err
    assert training.everything() == unrecorded(Training(stage, micro_batches=micro_batches), data)


@in_every_way
@at_every_stage
@in_16_bits
def test_a_nan_loss_gets_its_step_and_line(way, stage, dtype, path, capsys):
    data, training = batches(10, bad_forward=[7]), Training(stage, dtype)

    answer = train(way, training.step, training.state, data, path)

    assert_blames(answer, way, stage, (7, "forward", FORWARD_FAULT))
    assert "step 7 went bad: the loss is nan" in capsys.readouterr().err.partition("\n")[0]
    assert training.everything() == unrecorded(Training(stage, dtype), data)


@in_every_way
@at_every_stage
def test_a_nan_gradient_with_no_loss_scale_gets_its_line(way, stage, path):
    data, training = batches(5, bad_backward=[3]), Training(stage, torch.bfloat16)

    answer = train(way, training.step, training.state, data, path)

    assert_blames(answer, way, stage, (3, "backward", BACKWARD_FAULT))
    assert training.everything() == unrecorded(Training(stage, torch.bfloat16), data)


@in_every_way
@at_every_stage
def test_a_nan_gradient_that_no_scale_cures_is_bad(way, stage, path):
    training = Training(stage, scale_power=3)

    with contextlib.nullcontext() if stage == 0 else pytest.raises(Exception, match="already at minimum"):
        train(way, training.step, training.state, batches(40, bad_backward=range(2, 40)), path)

    answer = analyse(path)
    assert answer.verdict == "bad"
    assert (way, stage) == ("taped", 3) or blamed(answer)[1:] == ("backward", BACKWARD_FAULT)


@at_every_stage
@pytest.mark.parametrize(("options", "kept"), [({}, [0, 1, 2, 3, 4]), ({"window": (2, 4)}, [2, 3])])
def test_a_step_is_one_update_of_all_groups(stage, options, kept, path):
    training = Training(stage, micro_batches=2)

    train("recorded", training.step, training.state, batches(10), path, **options)

    assert steps_in(path) == kept


@in_every_way
@at_every_stage
@pytest.mark.parametrize("on_bad", ["skip", "raise"])
def test_on_bad_saves_the_weights(way, stage, on_bad, path):
    data, training = batches(4, bad_forward=[3]), Training(stage, torch.bfloat16)

    with pytest.raises(recorder.BadStep, match="step 3") if on_bad == "raise" else contextlib.nullcontext():
        train(way, training.step, training.state, data, path, on_bad=on_bad)

    assert training.everything()[0] == unrecorded(Training(stage, torch.bfloat16), data[:3])[0]
