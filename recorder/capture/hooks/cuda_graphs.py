"""Leaves CUDA graphs alone: a summary launched during capture would become a part of the user's graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from recorder.capture.gate import Gate
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.values import Values
from recorder.internals.patches import Patches

_GAP = "a CUDA graph was captured or replayed, and the ops in it are not recorded"


@dataclass(eq=False)
class CudaGraphs:
    """A compiled region's own graphs do not count: the mode is off inside it, and it is recorded as a whole."""

    _gate: Gate
    _values: Values
    _backlog: Backlog

    def __post_init__(self) -> None:
        self._patches = Patches()
        self._is_paused = False

    def install(self) -> None:
        for name, before in (("capture_begin", self._pause), ("capture_end", None), ("replay", self._note_replay)):
            self._patches.apply(torch.cuda.CUDAGraph, name, self._wrapped(getattr(torch.cuda.CUDAGraph, name), before))

    def remove(self) -> None:
        self._is_paused = False
        self._patches.undo()

    def _wrapped(self, original: Callable[..., Any], before: Callable[[], None] | None) -> Callable[..., Any]:

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if before and self._gate.sees_ops():
                self._gate.safely(before)
            is_capturing = False
            try:
                result = original(*args, **kwargs)
                is_capturing = before == self._pause
            finally:
                if self._is_paused and not is_capturing:
                    self._is_paused, self._gate.is_recording = False, True
            return result

        return method

    def _pause(self) -> None:
        self._backlog.settle()
        self._gate.caveats.gap(_GAP)
        self._is_paused, self._gate.is_recording = True, False

    def _note_replay(self) -> None:
        self._backlog.settle()
        self._values.forget_all()
        self._gate.caveats.gap(_GAP)
