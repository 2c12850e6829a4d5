"""The ops that gloo runs when a result arrives: its own are hidden, and the program's are shown."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from recorder.internals.dispatch import Mode
from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled


class Deliveries:
    def __init__(self) -> None:
        self._patches = Patches()

    def install(self, mode: Mode) -> None:
        if not self._patches:
            for owner, name, wrap in ((torch.distributed.Work, "wait", _unseen), (torch._C.Future, "then", _seen)):
                self._patches.apply(owner, name, never_compiled(wrap(vars(owner)[name], mode)))

    def remove(self) -> None:
        self._patches.undo()


def _unseen(wait: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    """A reduce-scatter ends inside `wait`, with a copy from a buffer whose making no op showed."""

    def wait_unseen(*args: Any, **kwargs: Any) -> Any:
        return mode.run_replaced_by(None, partial(wait, *args, **kwargs))

    return wait_unseen


def _seen(then: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    """A callback, such as that of a DDP communication hook, runs on gloo's thread, which has no mode."""

    def then_seen(future: Any, callback: Callable[[Any], Any]) -> Any:
        def call_back(done: Any) -> Any:
            return mode.run_on_this_thread(partial(callback, done))

        return then(future, call_back if mode.is_active() else callback)

    return then_seen
