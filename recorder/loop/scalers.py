"""Follows gradient scalers, which have no hooks: the loss before it is scaled, and updates that they leave out."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from recorder.internals.patches import Patches
from recorder.internals.private import Unobserved, never_compiled

if TYPE_CHECKING:
    from recorder.session import Session


class Scalers:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches = Patches()
        self._optimizer_ran = False
        self.seen: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self.scaled_this_step = False
        self.update_will_follow = False
        self.skipped_last_update = False

    def install(self) -> None:
        for owner in _with_subclasses(GradScaler):
            for name, report in (("scale", self._after_scale), ("update", self._after_update)):
                if original := vars(owner).get(name):
                    self._patches.apply(owner, name, _reporting(original, report))

    def remove(self) -> None:
        self._patches.undo()

    def gradient_scale(self, optimizer: Optimizer) -> float | None:
        """Call before each update. A scaler leaves it to a fused optimizer to unscale, or to skip."""
        self._optimizer_ran = True
        found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if not isinstance(found_inf, torch.Tensor):
            return 1.0
        with Unobserved():
            return None if found_inf.item() else (scale.item() if isinstance(scale, torch.Tensor) else 1.0)

    def abandon_update(self, optimizer: Optimizer | None) -> None:
        """After an exception from inside `scaler.step`, a scaler would take the next gradients as unscaled."""
        if optimizer is not None and self.update_will_follow:
            for scaler in self.seen:
                scaler._per_optimizer_states.clear()
            for leftover in ("grad_scale", "found_inf"):
                vars(optimizer).pop(leftover, None)

    @never_compiled
    def _after_scale(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        session = self._session
        if session.owns_this_thread() and scaler.is_enabled():
            loss = args[0] if args else kwargs.get("outputs")
            self.seen.add(scaler)
            self.scaled_this_step = self.update_will_follow = True
            self.skipped_last_update = False
            if session.is_recording:
                session.safely(session.marks.add_unscaled_loss, loss)
            session.listener.loss_scaled(scaler, loss)

    @never_compiled
    def _after_update(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        session = self._session
        if session.owns_this_thread() and self.update_will_follow and scaler.is_enabled():
            was_skipped, self._optimizer_ran, self.update_will_follow = not self._optimizer_ran, False, False
            self.skipped_last_update = was_skipped
            if was_skipped:
                session.steps.after_update()
                session.listener.after_skip()
            session.follow_window_after_update()


def _with_subclasses(base: type[GradScaler]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)


def _reporting(method: Callable[..., Any], report: Callable[..., None]) -> Callable[..., Any]:
    @wraps(method)
    def patched(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            report(*args, **kwargs)
        return result

    return patched
