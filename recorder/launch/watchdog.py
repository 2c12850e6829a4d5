"""Answers a signal for a main thread that hangs, as behind a dead rank. Python runs no handler until it returns."""

import _thread
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from recorder.internals.signals import ENDING_SIGNALS
from recorder.launch.termination import Termination

SECONDS_TO_ANSWER = 1.0
SECONDS_TO_END = 20.0  # Slurm, torchrun and `spawn` send SIGKILL after 30

_installed: list["Watchdog"] = []
_forking = threading.local()


class Watchdog:
    """It learns of signals through Python's wakeup pipe. A program that sets its own, as asyncio may, turns it off."""

    def __init__(self, termination: Termination, save: Callable[[], None], is_sealing: Callable[[], bool]) -> None:
        self._termination, self._save, self._is_sealing = termination, save, is_sealing
        self._answered_at = -SECONDS_TO_END

    def install(self) -> None:
        if os.name != "posix":
            return
        reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        _installed.append(self)
        if (theirs := signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
        _start(self._listen, reading)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
            if (theirs := signal.set_wakeup_fd(-1)) != self._writing:
                signal.set_wakeup_fd(theirs)
            os.close(self._writing)

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()

    def _listen(self, pipe: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must interrupt the program's threads
        with suppress(OSError):  # a daemon closes all files
            while arrived := os.read(pipe, 1):
                if self._termination.hears(arrived[0]):
                    _start(self._save_if_unanswered, time.monotonic())
                    _start(self._end_if_hanging, arrived[0])
            os.close(pipe)

    def _save_if_unanswered(self, arrived_at: float) -> None:
        time.sleep(SECONDS_TO_ANSWER)
        if self._answered_at < arrived_at - SECONDS_TO_ANSWER:
            self._save()

    def _end_if_hanging(self, number: int) -> None:
        time.sleep(SECONDS_TO_END)
        if self._termination.is_fatal(number) and not self._is_sealing():
            ctypes.CDLL(None).signal(number, None)  # Python lets only the main thread put the default back
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            signal.raise_signal(number)


def _start(work: Callable[..., None], argument: object) -> None:
    """Not through `threading`, where the program would see it."""
    with suppress(RuntimeError):
        _thread.start_new_thread(work, (argument,))


def _before_fork() -> None:
    """A child's signal must not reach the pipe, where it would be taken for the parent's."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS) if _installed else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _remove_in_child() -> None:
    for watchdog in list(_installed):
        watchdog.remove()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_remove_in_child)
