"""The loss and gradient norms of the steps that were not recorded: all recent ones, and ever fewer of the older."""

import math
import time
from array import array
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from recorder.sink import Note, Sink

RECENT_STEPS = 256
OLDER_STEPS = 512
_KIND = "history"


class _Entry(NamedTuple):
    step: int
    loss: float | None
    parameters: tuple[str, ...]
    norms: "array[float]"


class History:
    """It is saved as it grows, in drafts, so that it can be read during the run and outlives a kill."""

    def __init__(self, sink: Sink, seconds_between_saves: float = 2.0) -> None:
        self._sink = sink
        self._seconds_between_saves = seconds_between_saves
        self._saved_at = time.monotonic()
        self._unsaved = 0
        self._recent: deque[_Entry] = deque()
        self._older: list[_Entry] = []
        self._aged = 0  # how many entries have left `_recent`
        self._stride = 1
        self._parameters: dict[tuple[str, ...], tuple[str, ...]] = {}  # entries share these tuples

    def add(self, step: int, loss: float | None, norms: dict[str, float]) -> None:
        if len(self._parameters) > RECENT_STEPS:
            self._parameters.clear()
        parameters = self._parameters.setdefault(names := tuple(norms), names)
        self._recent.append(_Entry(step, loss, parameters, array("f", norms.values())))
        self._unsaved += 1
        if len(self._recent) > RECENT_STEPS:
            self._age(self._recent.popleft())
        if time.monotonic() - self._saved_at >= self._seconds_between_saves:
            self.save()

    def save(self) -> None:
        unsaved, self._unsaved, self._saved_at = self._unsaved, 0, time.monotonic()
        if self._sink.has_many_drafts:
            self._sink.replace_drafts(_KIND, _notes([*self._older, *self._recent]), are_drafts=True)
        elif unsaved:
            self._sink.write_drafts(_KIND, _notes(list(self._recent)[-unsaved:]))

    def settle(self) -> None:
        """Writes it for good, at the end or before a bad step, and begins anew."""
        entries = [*self._older, *self._recent]
        self._older, self._recent, self._aged, self._stride, self._unsaved = [], deque(), 0, 1, 0
        self._sink.replace_drafts(_KIND, _notes(entries), are_drafts=False)

    def _age(self, entry: _Entry) -> None:
        if self._aged % self._stride == 0:
            self._older.append(entry)
        self._aged += 1
        if len(self._older) > OLDER_STEPS:
            self._older, self._stride = self._older[::2], self._stride * 2


def _notes(entries: list[_Entry]) -> list[Note]:
    """One for each set of parameters, such as a generator's and a critic's."""
    parts: defaultdict[tuple[str, ...], list[_Entry]] = defaultdict(list)
    for entry in entries:
        parts[entry.parameters].append(entry)
    return [_note(parameters, part) for parameters, part in parts.items()]


def _note(parameters: tuple[str, ...], entries: list[_Entry]) -> Note:
    losses = [entry.loss if entry.loss is None or math.isfinite(entry.loss) else str(entry.loss) for entry in entries]
    facts = {"steps": [entry.step for entry in entries], "loss": losses, "parameters": parameters}
    return facts, b"".join(np.asarray(entry.norms, "<f4").tobytes() for entry in entries)
