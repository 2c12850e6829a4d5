"""Leaves CUDA graphs alone: a summary launched during capture would become a part of the user's graph."""

from dataclasses import dataclass

from recorder.capture.gate import Gate
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.values import Values
from recorder.loop.listener import Listener


@dataclass(eq=False)
class CudaGraphs(Listener):
    """A graph inside a compiled region does not count: the mode is off there, and it is recorded as a whole."""

    _gate: Gate
    _values: Values
    _backlog: Backlog

    def __post_init__(self) -> None:
        self._is_paused = False

    def before_capture(self) -> None:
        if self._gate.sees_ops():
            self._gate.safely(self._note_gap)
            self._is_paused, self._gate.is_recording = True, False

    def after_capture(self) -> None:
        if self._is_paused:
            self._is_paused, self._gate.is_recording = False, not self._gate.is_closed

    def before_graph_replay(self) -> None:
        if self._gate.sees_ops():
            self._gate.safely(self._note_gap)
            self._gate.safely(self._values.forget_all)

    def _note_gap(self) -> None:
        self._backlog.settle()
        self._gate.caveats.cuda_graph()
