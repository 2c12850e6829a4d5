"""Follows every optimizer's `step`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.internals.private import add_step_hooks, never_compiled, remove_step_hooks
from recorder.loop.listener import Listener
from recorder.loop.scalers import Scalers
from recorder.stacks.sites import PHASE_MARKERS
from recorder.stacks.sources import within_torch
from recorder.stacks.variables import frames_from
from recorder.tracefile.schema import Phase

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class Updates:
    _listeners: list[Listener]
    _is_ours: Callable[[], bool]
    _scalers: Scalers
    _end_update: Callable[[], None]

    def install(self) -> None:
        add_step_hooks(self._before_step, self._after_step)

    def remove(self) -> None:
        if not running_steps():  # or torch may be looping over its hooks
            remove_step_hooks(self._before_step, self._after_step)

    def _is_outermost_step(self) -> bool:
        """The hooks fire again when a subclass calls `super().step()`, and not at all after an exception."""
        return not torch.compiler.is_compiling() and self._is_ours() and running_steps() <= 1

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not self._is_outermost_step():
            return None
        for listener in self._listeners:
            listener.optimizer_called()
        # Lightning and LBFGS run forward and backward inside the step, so the update begins after the closure.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._wrap_closure(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap_closure(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def _wrap_closure(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run_closure(*args: Any, **kwargs: Any) -> Any:
            self._begin_closure(optimizer)
            loss = closure(*args, **kwargs)
            self._begin_update(optimizer)
            return loss

        PHASE_MARKERS[run_closure.__code__] = Phase.FORWARD
        return run_closure

    @never_compiled
    def _begin_closure(self, optimizer: Optimizer) -> None:
        for listener in self._listeners if self._is_ours() else ():
            listener.before_closure(optimizer)

    @never_compiled
    def _begin_update(self, optimizer: Optimizer) -> None:
        if self._is_ours():
            gradient_scale = self._scalers.gradient_scale(optimizer)
            for listener in self._listeners:
                listener.before_update(optimizer, gradient_scale)

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_outermost_step():
            for listener in self._listeners:
                listener.after_update(optimizer)
            self._end_update()


def running_steps() -> int:
    codes = (frame.f_code for frame in frames_from(sys._getframe()))
    return sum(code.co_name == "wrapper" and within_torch(code.co_filename) == "optim/optimizer.py" for code in codes)
