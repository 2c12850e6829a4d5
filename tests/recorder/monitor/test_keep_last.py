import sys

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.recorder.monitor.test_on_bad import recorded
from tests.support.training import Training, analyze, batches, notes, step_numbers


def op_names(path, number):
    with Trace(path) as trace:
        step = trace.step(number)
        return [step.op(index).name for index in range(len(step))]


@pytest.mark.parametrize(
    ("keep_last", "bad", "on_bad", "kept"),
    [
        (3, [], "continue", [17, 18, 19]),
        (3, [7], "continue", [5, 6, 7, 17, 18, 19]),  # every step from 7 on is bad
        (2, [4, 11], "skip", [3, 4, 10, 11, 18, 19]),
        (0, [7], "skip", [7]),
        (2, [7], "raise", [6, 7]),
    ],
)
def test_keep_last(path, keep_last, bad, on_bad, kept):
    try:
        recorded(Training(), path, batches(20, bad), keep_last=keep_last, on_bad=on_bad)
    except recorder.BadStep:
        assert on_bad == "raise"
    assert step_numbers(path) == kept
    answer = analyze("first-bad", path)
    assert (answer["culprit"] or {}).get("step") == (bad[0] if bad else None)


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("scaled", [False, True])
def test_window_and_every_give_the_same_ids_and_results(tmp_path, explicit, scaled):
    def run(name, **options):
        training = Training(scaled=scaled)
        training.scaler._init_scale = 2.0**19  # so that the first updates are skipped
        recorded(training, tmp_path / name, batches(12), explicit=explicit, **options)
        return training.everything()

    assert run("all.h5") == run("some.h5", window=(1, 10), every=2) == run("late.h5", window=(9, None))
    assert step_numbers(tmp_path / "some.h5") == [1, 3, 5, 7, 9]
    assert step_numbers(tmp_path / "late.h5") == [9, 10, 11]
    for number in (1, 3, 9):
        some = op_names(tmp_path / "some.h5", number)
        assert some == op_names(tmp_path / "all.h5", number)[: len(some)]
        assert "aten.log.default" in some


@pytest.mark.parametrize("explicit", [True, False])
def test_other_steps_are_unhooked(path, explicit):
    training, modes = Training(), []
    training.model.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_dispatch_stack()))
    recorded(training, path, batches(7), explicit=explicit, every=3)
    assert modes == [1, 0, 0, 1, 0, 0, 1]


def test_step_numbers_can_be_given(path):
    training = Training()
    with recorder.Recorder(path, every=10) as rec:
        for number, batch in zip((5, 10, 15, 20), batches(4), strict=True):
            with rec.step(number=number):
                rec.result(training.step(batch))
    assert step_numbers(path) == [10, 20]


def test_max_bytes_keeps_the_start_the_bad_step_and_the_end(path):
    recorded(Training(), path, batches(90, [80], micro_batches=4), max_bytes=1 << 20, on_bad="skip")
    numbers = step_numbers(path)
    assert path.stat().st_size <= 1 << 20
    assert numbers[0] == 0
    assert numbers[-4:] == [79, 80, 88, 89]
    assert 78 not in numbers
    assert analyze("first-bad", path)["culprit"]["step"] == 80


def test_step_too_large_for_max_bytes_is_a_gap(path):
    def step():
        for row in torch.rand(6000, 8):
            row.exp()

    recorder.record(step, path, max_bytes=1 << 20)
    assert path.stat().st_size <= 1 << 20
    assert "no room" in notes(path, "gap")[0]["message"]
    assert analyze("first-bad", path)["verdict"] == "inconclusive"


@pytest.mark.parametrize("options", [{}, {"keep_last": 2}])
def test_close_at_any_moment(tmp_path, options):
    """A profile function stands where a signal handler can run: between any two calls, the recorder's included."""

    def run(path, moment):
        torch.manual_seed(0)
        model, calls = nn.Linear(2, 1), [0]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def interrupt(frame, event, argument):
            if event in ("call", "c_return"):
                calls[0] += 1
                if calls[0] == moment:
                    rec.close()

        with recorder.Recorder(path, **options) as rec:
            for number in range(3):
                sys.setprofile(interrupt if number == 2 else None)
                with rec.step():
                    model(torch.ones(2)).sum().backward()
                    optimizer.step()
            sys.setprofile(None)
        return calls[0], model.weight.tolist()

    count, expected = run(tmp_path / "whole.h5", None)
    for moment in [*range(1, count - 150, count // 8), *range(count - 150, count, 13)]:
        path = tmp_path / f"{moment}.h5"
        assert run(path, moment)[1] == expected
        assert analyze("info", path)["state"] == "sealed"
        assert step_numbers(path) in ([0, 1], [0, 1, 2], [1, 2])
        assert analyze("first-bad", path)["verdict"] != "bad"
