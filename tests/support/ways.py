"""Runs one training loop in each of the three ways."""

import pytest

import recorder
from tests.support.traces import analyse

WAYS = ("recorded", "taped", "watched")
in_every_way = pytest.mark.parametrize("way", WAYS)


def train(way, step, state, batches, path, **options):
    """Returns the answer of `first-bad`."""
    run(way, step, state, batches, path, **options)
    return analyse(path)


def run(way, step, state, batches, path, **options):
    if way == "watched":
        with recorder.watch(step, path, state=state, **{"on_bad": "continue", **options}) as watched:
            for batch in batches:
                watched(batch)
    else:
        with recorder.Recorder(path, watch=way == "taped", **options):
            for batch in batches:
                step(batch)


def blamed(answer):
    """The culprit's step, phase and line."""
    assert answer.culprit, answer
    op = answer.culprit.op
    return op.step, op.phase, op.location.code
