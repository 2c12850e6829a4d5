"""Follows gradient scalers, which have no hooks: the loss before it is scaled, and updates that they leave out."""

import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from recorder.internals.patches import Patches
from recorder.internals.private import Unobserved, never_compiled
from recorder.loop.listener import Listener


class Scalers:
    def __init__(self, listeners: list[Listener], is_ours: Callable[[], bool]) -> None:
        self._listeners = listeners
        self._is_ours = is_ours
        self._optimizer_ran = False
        self.seen: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self.scaled_this_step = False
        self.update_will_follow = False
        self.skipped_last_update = False

    def patch(self, patches: Patches) -> None:
        for owner in _with_subclasses(GradScaler):
            for name, report in (("scale", self.after_scale), ("update", self._after_update)):
                if original := vars(owner).get(name):
                    patches.apply(owner, name, _reporting(original, report))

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
    def after_scale(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if self._is_ours() and scaler.is_enabled():
            loss = args[0] if args else kwargs.get("outputs")
            self.seen.add(scaler)
            self.scaled_this_step = self.update_will_follow = True
            self.skipped_last_update = False
            for listener in self._listeners:
                listener.loss_scaled(scaler, loss)

    @never_compiled
    def _after_update(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if self._is_ours() and self.update_will_follow and scaler.is_enabled():
            was_skipped, self._optimizer_ran, self.update_will_follow = not self._optimizer_ran, False, False
            self.skipped_last_update = was_skipped
            for listener in self._listeners if was_skipped else ():
                listener.after_skip()
            for listener in self._listeners:
                listener.update_is_over()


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
