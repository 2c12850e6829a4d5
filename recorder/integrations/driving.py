"""Drives a `Recorder` from a trainer's events, which have no `with` block."""

import atexit
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from recorder import active
from recorder.options import Options
from recorder.recording import Recorder


class Driver:
    """Between runs it holds only a path and options, so that a trainer can send it to spawned processes."""

    def __init__(self, path: str | os.PathLike[str], options: dict[str, Any]) -> None:
        if "first_step" in options:
            raise TypeError("`first_step` is not an option here: steps take their numbers from the trainer")
        Options.from_keywords(options)
        self._path = Path(path)
        self._options = options
        self._recorder: Recorder | None = None
        self._step: ExitStack | None = None

    def start(self, first_step: int) -> None:
        self.stop()
        self._recorder = Recorder(self._path, first_step=first_step, **self._options).__enter__()
        atexit.register(self._stop_at_exit)

    def begin_step(self, number: int) -> None:
        """Does nothing while a step is open, so each micro-batch may call it."""
        if self._recorder is not None and self._step is None:
            step = ExitStack()
            step.enter_context(self._recorder.step(number))
            self._step = step

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def pause(self) -> None:
        """A whole evaluation would otherwise be part of the next step."""
        if self._owns_recording() and (session := active.session()) and session.is_recording:
            session.detach()

    def resume(self) -> None:
        if self._owns_recording() and (session := active.session()):
            session.follow_window()

    def stop(self, error: BaseException | None = None) -> None:
        recorder, step, self._recorder, self._step = self._recorder, self._step, None, None
        if recorder is None:
            return
        atexit.unregister(self._stop_at_exit)
        exits = ExitStack()
        exits.push(recorder)
        if step is not None:
            exits.push(step)
        exits.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def _owns_recording(self) -> bool:
        return self._recorder is not None and active.owner() is self._recorder

    def _stop_at_exit(self) -> None:
        self.stop(getattr(sys, "last_value", None))
