"""Leaves CUDA graphs alone: a summary launched during capture would become a part of the user's graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch

from recorder.internals.patches import Patches

if TYPE_CHECKING:
    from recorder.session import Session

_GAP = "a CUDA graph was captured or replayed, and the ops in it are not recorded"


class CudaGraphs:
    """A compiled region's own graphs do not count: the mode is off inside it, and it is recorded as a whole."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches = Patches()
        self._is_paused = False

    def install(self) -> None:
        for name, before in (("capture_begin", self._pause), ("capture_end", None), ("replay", self._note_replay)):
            self._patches.apply(torch.cuda.CUDAGraph, name, self._wrapped(getattr(torch.cuda.CUDAGraph, name), before))

    def remove(self) -> None:
        self._is_paused = False
        self._patches.undo()

    def _wrapped(self, original: Callable[..., Any], before: Callable[[], None] | None) -> Callable[..., Any]:
        session = self._session

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if before and session.is_recording and session.mode.is_active():
                session.safely(before)
            is_capturing = False
            try:
                result = original(*args, **kwargs)
                is_capturing = before == self._pause
            finally:
                if self._is_paused and not is_capturing:
                    self._is_paused, session.is_recording = False, True
            return result

        return method

    def _pause(self) -> None:
        session = self._session
        session.values.settle()
        session.report_gap(_GAP)
        self._is_paused, session.is_recording = True, False

    def _note_replay(self) -> None:
        session = self._session
        session.values.settle()
        session.values.forget_all()
        session.report_gap(_GAP)
