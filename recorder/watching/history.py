"""The loss and gradient norms of the steps that were not recorded: all recent ones, and ever fewer of the older."""

import math
from array import array
from collections import deque
from itertools import groupby
from typing import NamedTuple

import numpy as np

from recorder.sink import Sink

RECENT_STEPS = 256
OLDER_STEPS = 512


class _Entry(NamedTuple):
    step: int
    loss: float | None
    parameters: tuple[str, ...]
    norms: "array[float]"


class History:
    def __init__(self) -> None:
        self._recent: deque[_Entry] = deque()
        self._older: list[_Entry] = []
        self._aged = 0  # how many entries have left `_recent`
        self._stride = 1
        self._parameters: tuple[str, ...] = ()

    def add(self, step: int, loss: float | None, norms: dict[str, float]) -> None:
        if (parameters := tuple(norms)) != self._parameters:  # entries share one tuple
            self._parameters = parameters
        self._recent.append(_Entry(step, loss, self._parameters, array("f", [*norms.values()])))
        if len(self._recent) > RECENT_STEPS:
            self._age(self._recent.popleft())

    def _age(self, entry: _Entry) -> None:
        if self._aged % self._stride == 0:
            self._older.append(entry)
        self._aged += 1
        if len(self._older) > OLDER_STEPS:
            self._older, self._stride = self._older[::2], self._stride * 2

    def move_to(self, sink: Sink) -> None:
        entries = [*self._older, *self._recent]
        self._older, self._recent, self._aged, self._stride = [], deque(), 0, 1
        for parameters, group in groupby(entries, key=lambda entry: entry.parameters):
            part = list(group)
            facts = {
                "steps": [entry.step for entry in part],
                "loss": [
                    entry.loss if entry.loss is None or math.isfinite(entry.loss) else str(entry.loss) for entry in part
                ],
                "parameters": parameters,
            }
            sink.write_note("history", facts, b"".join(np.asarray(entry.norms, "<f4").tobytes() for entry in part))
