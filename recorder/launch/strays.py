"""Notices child processes that may train unrecorded, so that their idle parent's trace is not called clean."""

import os
from functools import wraps
from multiprocessing.process import BaseProcess

from recorder.internals.patches import Patches

_SECONDS_OF_WORK = 1.0  # more than a call of `git` takes, and less than an import of torch


class Strays:
    def __init__(self) -> None:
        self._patches = Patches()
        self._was_started = False
        self._seconds_before = _seconds_of_children()

    @property
    def may_have_trained(self) -> bool:
        return self._was_started or _seconds_of_children() - self._seconds_before > _SECONDS_OF_WORK

    def install(self) -> None:
        original = BaseProcess.start

        @wraps(original)
        def start(process: BaseProcess) -> None:
            self._was_started |= not process.daemon  # as the workers of a DataLoader or a pool are
            original(process)

        self._patches.apply(BaseProcess, "start", start)

    def remove(self) -> None:
        self._patches.undo()


def _seconds_of_children() -> float:
    return os.times().children_user
