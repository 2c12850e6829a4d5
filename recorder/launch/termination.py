"""Hears of a signal that ends the job before the program does, whenever the program installs a handler of its own."""

import os
import signal
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from recorder.internals.signals import ENDING_SIGNALS

_installed: "weakref.WeakSet[Termination]" = weakref.WeakSet()


class Termination:
    """`signal.signal` and `signal.getsignal` are wrapped, so that the program sees only the handlers that it set.

    `save` is told the signal, whether it ends the process there and then, and which frame it interrupted.
    """

    def __init__(self, save: Callable[[int, bool, FrameType | None], None]) -> None:
        self._save = save
        self._set, self._get = signal.signal, signal.getsignal
        self._theirs: dict[int, Any] = {}
        self._were_handled: set[int] = set()  # by the program, which may have put the default back since

    def install(self) -> None:
        handlers = {number: self._get(number) for number in ENDING_SIGNALS}
        # None is a handler in C, which cannot be called from here.
        self._theirs = {number: handler for number, handler in handlers.items() if handler is not None}
        _installed.add(self)
        for number, handler in self._theirs.items():
            self._set_handler(number, handler)
        vars(signal).update(signal=self._set_handler, getsignal=self._get_handler)

    def remove(self) -> None:
        if self not in _installed:
            return
        _installed.discard(self)
        if signal.signal == self._set_handler:
            signal.signal = self._set
        if signal.getsignal == self._get_handler:
            signal.getsignal = self._get
        for number, handler in self._theirs.items():
            if self.hears(number):
                self._set(number, handler)

    def hears(self, number: int) -> bool:
        return number in self._theirs and self._get(number) == self._handle

    def is_fatal(self, number: int) -> bool:
        """Whether the signal, which has arrived, would surely have ended the program."""
        return self.hears(number) and not callable(self._theirs[number]) and number not in self._were_handled

    def _set_handler(self, signalnum: int, handler: Any) -> Any:
        if signalnum not in self._theirs or self not in _installed:
            return self._set(signalnum, handler)
        # A program that handles one of the others may mean anything by it.
        is_heard = handler == signal.SIG_DFL or (callable(handler) and signalnum == signal.SIGTERM)
        if callable(handler) and not is_heard:
            self._were_handled.add(signalnum)
        self._set(signalnum, self._handle if is_heard else handler)
        previous, self._theirs[signalnum] = self._theirs[signalnum], handler
        return previous

    def _get_handler(self, signalnum: int) -> Any:
        return self._theirs[signalnum] if signalnum in self._theirs and self in _installed else self._get(signalnum)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        theirs = self._theirs[number]
        if callable(theirs):
            self._were_handled.add(number)
        else:
            self._were_handled.discard(number)
        try:
            self._save(number, not callable(theirs), frame)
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
