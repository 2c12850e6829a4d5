"""Carries the past of a lasting inf or nan through the steps that are not replayed.

A state that went bad in one step is made anew in each later one, on the same line. Only the first is replayed, and
the others are taken to have its past. Without that, the step that it harms at last would blame its input.
"""

from recorder.capture.ledger.values import Values
from recorder.taping.survey import Survey


class Pasts:
    """Call inside `Gate.safely`."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._by_clue: dict[tuple[object, ...], tuple[object, int]] = {}

    def learn(self, replayed: Survey) -> None:
        for probe in replayed.non_finite():
            if (
                probe.tensor
                and (tensor := probe.tensor()) is not None
                and (storage := self._values.storage_of(tensor)).trail
            ):
                self._by_clue[probe.clue] = storage.trail, storage.model_pass

    def pass_on(self, unreplayed: Survey) -> None:
        for probe in unreplayed.non_finite():
            if probe.tensor and (tensor := probe.tensor()) is not None and (past := self._by_clue.get(probe.clue)):
                storage = self._values.storage_of(tensor)
                storage.note_write(0)
                storage.trail, storage.model_pass = past
