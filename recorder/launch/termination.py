"""Hears of SIGTERM before the program does, whenever the program installs a handler of its own."""

import os
import signal
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

_installed: "weakref.WeakSet[Termination]" = weakref.WeakSet()


class Termination:
    """`signal.signal` and `signal.getsignal` are wrapped, so that the program sees only the handlers that it set.

    `save` is told whether the signal ends the process there and then, and which frame it interrupted.
    """

    def __init__(self, save: Callable[[bool, FrameType | None], None]) -> None:
        self._save = save
        self._set, self._get = signal.signal, signal.getsignal
        self._theirs: Any = None

    def install(self) -> None:
        self._theirs = self._get(signal.SIGTERM)
        if self._theirs is not None:  # None is a handler in C, which cannot be called from here
            _installed.add(self)
            self._set_handler(signal.SIGTERM, self._theirs)
            vars(signal).update(signal=self._set_handler, getsignal=self._get_handler)

    def remove(self) -> None:
        if self not in _installed:
            return
        _installed.discard(self)
        if signal.signal == self._set_handler:
            signal.signal = self._set
        if signal.getsignal == self._get_handler:
            signal.getsignal = self._get
        if self._get(signal.SIGTERM) == self._handle:
            self._set(signal.SIGTERM, self._theirs)

    def _set_handler(self, signalnum: int, handler: Any) -> Any:
        if signalnum != signal.SIGTERM or self not in _installed:
            return self._set(signalnum, handler)
        is_heard = callable(handler) or handler == signal.SIG_DFL
        self._set(signalnum, self._handle if is_heard else handler)
        previous, self._theirs = self._theirs, handler
        return previous

    def _get_handler(self, signalnum: int) -> Any:
        return self._theirs if signalnum == signal.SIGTERM and self in _installed else self._get(signalnum)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        theirs = self._theirs
        try:
            self._save(not callable(theirs), frame)
        finally:
            if callable(theirs):
                theirs(number, frame)
            else:
                self._set(number, signal.SIG_DFL)
                signal.raise_signal(number)


def _remove_in_child() -> None:
    for termination in list(_installed):
        termination.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_in_child)
