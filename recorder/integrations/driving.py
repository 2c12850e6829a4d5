"""Drives a `Recorder` from a trainer's events, which have no `with` block."""

import atexit
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from recorder import active
from recorder.capture.steps.marks import result_parts
from recorder.environment import Rank
from recorder.options import Options
from recorder.recording import Recorder, Way, way_of

_IMPORTED_AT = time.time()
_ABOUT_TRAINING = ("window", "every", "break_at", "on_bad")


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
        self._since = _IMPORTED_AT  # kept here for the processes that a trainer spawns
        self.stage: str | None = None  # None in training

    @property
    def is_running(self) -> bool:
        return self._recorder is not None

    def start(self, first_step: int) -> None:
        """For training."""
        self.stop()
        self._open(self._path, first_step, self._options)

    def start_stage(self, stage: str) -> None:
        """For an evaluation or a prediction on its own, whose steps are its batches. It spares an earlier trace."""
        if active.session() is not None:
            return
        path = self._path.with_stem(f"{self._path.stem}.{stage}") if self._has_trace() else self._path
        self._open(path, 0, {name: option for name, option in self._options.items() if name not in _ABOUT_TRAINING})
        self.stage = stage

    def _has_trace(self) -> bool:
        """Whether this program has written one at the path."""
        paths = (self._path.expanduser(), Rank(0, 2).path_of(self._path.expanduser()))
        return any(path.is_file() and path.stat().st_mtime >= self._since for path in paths)

    def _open(self, path: Path, first_step: int, options: dict[str, Any]) -> None:
        self._recorder = Recorder(path, first_step=first_step, **options).__enter__()
        atexit.register(self._stop_at_exit)

    def begin_step(self, number: int | None) -> None:
        """Does nothing while a step is open, so each micro-batch may call it."""
        if self._recorder is not None and self._step is None:
            step = ExitStack()
            step.enter_context(self._recorder.step(number))
            self._step = step

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def begin_batch(self, next_step: int) -> None:
        """Of evaluation. Within training it is a part of the step that follows, and stays only if it has news."""
        if self.stage is not None:
            self.end_step()
            self.begin_step(None)
        elif way := self._way():
            way.begin_batch(next_step if self._step is None else None)

    def end_batch(self) -> None:
        if self.stage is not None:
            self.end_step()
        elif way := self._way():
            way.end_batch()

    def hand_over(self, name: str, results: object) -> None:
        """The trainer gives these to the program, which need not read them while it is recorded."""
        if way := self._way():
            for part_name, part in result_parts(name, results):
                if isinstance(part, torch.Tensor):
                    way.hand_over(part_name, part)

    def stop(self, error: BaseException | None = None) -> None:
        recorder, step, self._recorder, self._step = self._recorder, self._step, None, None
        self.stage = None
        if recorder is None:
            return
        atexit.unregister(self._stop_at_exit)
        exits = ExitStack()
        exits.push(recorder)
        if step is not None:
            exits.push(step)
        exits.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def _way(self) -> Way | None:
        return way_of(self._recorder) if self._recorder is not None and active.owner() is self._recorder else None

    def _stop_at_exit(self) -> None:
        self.stop(getattr(sys, "last_value", None))
