"""Follows gradient scalers, which have no hooks: the loss before it is scaled, and updates that they leave out."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from recorder.internals.patches import Patches, with_subclasses
from recorder.internals.private import Unobserved, never_compiled
from recorder.loop.framework import Framework
from recorder.loop.listener import Listener
from recorder.rules.harm import scaler_is_stuck

Scaler = GradScaler | Framework


class Scalers:
    def __init__(self, listeners: list[Listener], is_ours: Callable[[], bool], end_update: Callable[[], None]) -> None:
        self._listeners = listeners
        self._is_ours = is_ours
        self._end_update = end_update
        self._optimizer_ran = False
        self.seen: weakref.WeakSet[Scaler] = weakref.WeakSet()
        self.scaled_this_step = False
        self.update_will_follow = False
        self.skipped_last_update = False

    def patch(self, patches: Patches) -> None:
        for owner in with_subclasses(GradScaler):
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
                if isinstance(scaler, GradScaler):
                    scaler._per_optimizer_states.clear()
            for leftover in ("grad_scale", "found_inf"):
                vars(optimizer).pop(leftover, None)

    @never_compiled
    def after_scale(self, scaler: Scaler, *args: Any, **kwargs: Any) -> None:
        if self._is_ours() and scaler.is_enabled():
            loss = args[0] if args else kwargs.get("outputs")
            self.seen.add(scaler)
            self.scaled_this_step = self.update_will_follow = True
            self.skipped_last_update = False
            for listener in self._listeners:
                listener.loss_scaled(scaler, loss)

    @never_compiled
    def before_release(self, loss: torch.Tensor) -> None:
        for listener in self._listeners:
            listener.loss_released(loss)

    @never_compiled
    def _after_update(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if self._is_ours() and self.update_will_follow and scaler.is_enabled():
            self.conclude_update(is_skipped=not self._optimizer_ran, is_scaled=True)

    def conclude_update(self, *, is_skipped: bool, is_scaled: bool) -> None:
        self._optimizer_ran, self.update_will_follow, self.skipped_last_update = False, False, is_skipped
        for listener in self._listeners if is_skipped else ():
            listener.after_skip(is_scaled=is_scaled)
        self._end_update()


def is_stuck(scaler: Scaler) -> bool:
    return scaler_is_stuck(scaler.get_scale(), scaler.fruitless_skips if isinstance(scaler, Framework) else 0)


def _reporting(method: Callable[..., Any], report: Callable[..., None]) -> Callable[..., Any]:
    @wraps(method)
    def patched(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            report(*args, **kwargs)
        return result

    return patched
