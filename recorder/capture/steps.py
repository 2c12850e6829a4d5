"""Decides where one step ends and the next begins."""

import gc
from collections.abc import Callable
from types import FrameType

import torch
from torch.optim import Optimizer

_SEEN = "__nananalyze_seen__"


class Steps:
    """Without explicit steps, an update only makes the end due, so that `scaler.update()` and the like stay with it."""

    def __init__(self, end_step: Callable[[], None], in_backward: Callable[[], bool]) -> None:
        self._end_step = end_step
        self._in_backward = in_backward
        self._explicit = False
        self._first_module: int | None = None
        self._looked_for_optimizer = False
        self.counts_module_calls = True  # until there is an optimizer, or an explicit step
        self.end_is_due = False
        self.did_work = False  # a module call, a backward pass or an update: what tells a step from leftover ops

    def begin_step(self) -> None:
        self.end_is_due = self.did_work = False
        self._first_module = None

    def enter_explicit_step(self) -> None:
        self.end_if_due()
        self._explicit = self.did_work = True
        self.counts_module_calls = False

    @property
    def in_explicit_step(self) -> bool:
        return self._explicit and self.did_work

    @property
    def is_explicit(self) -> bool:
        return self._explicit

    def end_if_due(self) -> None:
        if self.end_is_due and not self._in_backward():
            self._end_step()

    def before_work(self) -> None:
        self.end_if_due()
        self.did_work = self.did_work or not self._explicit

    def before_update(self) -> None:
        self.counts_module_calls = False
        self.before_work()

    def after_update(self) -> None:
        self.counts_module_calls = False
        self.end_is_due = not self._explicit

    def inside_outermost_module(self, call: FrameType) -> None:
        variables = call.f_locals
        if _SEEN in variables:
            return
        variables[_SEEN] = True  # tells this call from the next without holding the frame
        module = variables["self"]
        if id(module) == self._first_module and not self._in_backward():
            if not self._looked_for_optimizer and _has_optimizer(module):  # micro-batches before the first update
                self.counts_module_calls = False
                return
            self._looked_for_optimizer = True
            self._end_step()
        self._first_module = self._first_module or id(module)
        self.did_work = True


def _has_optimizer(module: torch.nn.Module) -> bool:
    """Whether a live optimizer trains this module."""
    own = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
    optimizers = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return any(id(parameter) in own for group in groups for parameter in group["params"])
