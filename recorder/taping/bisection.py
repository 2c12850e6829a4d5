"""Finds the sample that did it, by replays that are not recorded. No statistic could: batch norm spreads a nan."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from recorder.loop.listener import LoadedBatch
from recorder.session import Session
from recorder.taping.player import Player, Rows
from recorder.taping.stage import Stage
from recorder.taping.tape import Probe, Slot, Tape


class Blamed(NamedTuple):
    batch: LoadedBatch
    samples: list[Any]  # empty unless one alone explains it


def last_batch(tape: Tape, position: int) -> LoadedBatch | None:
    """The one that the model was given last before a position. A loader may have been ahead of it."""
    before = tape.entries[:position][::-1]
    has_model, wanted = any(entry.box for entry in before), set[Slot]()
    for entry in before:
        if entry.box or not has_model or not wanted.isdisjoint(entry.outputs):
            if entry.batches:
                return entry.batches[0]
            wanted.update(entry.reads)
    return None


class Bisection:
    """Use on the stage's thread. A step is bad if its gradients' norm is over `limit`, or if a probe says so."""

    def __init__(
        self, session: Session, stage: Stage, tape: Tape, is_bad: Callable[[Probe, float], bool], limit: float
    ):
        self._session, self._stage, self._tape = session, stage, tape
        self._is_bad, self._limit = is_bad, limit

    def blame(self) -> Blamed | None:
        position = self._first_bad(len(self._tape.entries), None)
        if position is None or (batch := last_batch(self._tape, position)) is None:
            return None
        indices = batch.indices or []
        suspects, sound = list(range(len(indices))), list[int]()
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            are_bad = [self._first_bad(position, _only(half, sound, batch)) is not None for half in halves]
            if are_bad[0] == are_bad[1]:
                return Blamed(batch, [])
            suspects, sound = halves[are_bad[1]], sound + halves[are_bad[0]]
        return Blamed(batch, [indices[row] for row in suspects])

    def _first_bad(self, last: int, edit: Rows | None) -> int | None:
        tape = self._tape
        with self._stage.shield(clears_gradients=tape.has_backward) as shield:
            player = Player(self._session, shield, tape, edit)
            player.rewind()
            with closing(player.play()) as positions:
                for position in positions:
                    numbers, player.numbers = player.numbers, {}
                    if any(self._is_bad(probe, number) for probe, number in numbers.items()):
                        return position
                    is_after_backward = position and tape.entries[position - 1].runs_backward
                    if is_after_backward and not math.hypot(*player.gradient_norms(tape.leaves())) <= self._limit:
                        return position
                    if position == last:
                        break
        return None


def _only(rows: list[int], sound: list[int], batch: LoadedBatch) -> Rows:
    """They stay where they are. The others give way to rows that are known to be sound, or else to copies of these."""
    kept, fillers = set(rows), sound or rows
    return Rows(batch, [row if row in kept else fillers[row % len(fillers)] for row in range(len(batch.indices or ()))])
