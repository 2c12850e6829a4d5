"""Decides where one step ends and the next begins."""

import gc
from collections.abc import Callable, Iterable
from types import FrameType

import torch
from torch.optim import Optimizer

from recorder.loop.frameworks.deepspeed import trained_by_engines
from recorder.loop.frameworks.megatron import main_parameter
from recorder.stacks.modules import running_modules

_SEEN = "__nananalyze_seen__"
_LONGEST_STEP = 1 << 16  # in ops, where nothing else ends one


class Steps:
    """Without explicit steps, an update only makes the end due, so that `scaler.update()` and the like stay with it."""

    def __init__(self, end_step: Callable[[], None], is_busy: Callable[[], bool]) -> None:
        self._end_step = end_step
        self._is_busy = is_busy
        self._explicit = False
        self._first_module: int | None = None
        self._looked_for_optimizer = False
        self.counts_module_calls = True  # until there is an optimizer, or an explicit step
        self._is_overlong = False
        self._awaits_forward = False
        self.end_is_due = False
        self.did_work = False  # a module call, a backward pass or an update: what tells a step from leftover ops

    def begin_step(self) -> None:
        self.end_is_due = self.did_work = self._is_overlong = self._awaits_forward = False
        self._first_module = None

    def enter_explicit_step(self) -> None:
        self._awaits_forward = False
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
        is_updating = self._awaits_forward and not torch.is_grad_enabled()
        if self.end_is_due and not is_updating and not self._is_busy():
            self._end_step()

    def before_work(self) -> None:
        self._awaits_forward = False
        self.end_if_due()
        self.did_work = self.did_work or not self._explicit

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        """With no optimizer and no module, it ends the step; an update by hand under `no_grad` stays with it."""
        if self._first_module is None and not self._finds_optimizer(leaves):
            self.end_is_due = self._awaits_forward = True

    def note_length(self, ops: int, *, skips_batches: bool) -> None:
        """Ends a step that nothing else would, such as that of a loop which skips every batch."""
        if ops < _LONGEST_STEP or self._explicit:
            return
        if not (self._is_overlong or skips_batches) and self.counts_module_calls and _optimized():
            self.counts_module_calls = False
        self._is_overlong = True
        if skips_batches or (self.counts_module_calls and not running_modules()):
            self.end_is_due, self.did_work, self._awaits_forward = True, True, False

    def before_update(self) -> None:
        self.counts_module_calls = False
        self.end_is_due = self.end_is_due and not self._awaits_forward  # an optimizer has turned up after all
        self.before_work()

    def after_update(self) -> None:
        self.counts_module_calls = False
        self.end_is_due = not self._explicit

    def inside_outermost_module(self, call: FrameType) -> None:
        variables = call.f_locals
        if _SEEN in variables:
            return
        variables[_SEEN] = True  # tells this call from the next without holding the frame
        self.before_outermost_module(variables["self"])

    def before_outermost_module(self, module: torch.nn.Module) -> None:
        if (id(module) == self._first_module or self._is_overlong) and not self._is_busy():
            if self._finds_optimizer(module.parameters()):  # micro-batches before the first update
                return
            self._end_step()
        self._first_module = self._first_module or id(module)
        self.did_work = True

    def _finds_optimizer(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Looks once for a live optimizer that trains one of them, and leaves the steps to it."""
        if not self._looked_for_optimizer:
            self._looked_for_optimizer = True
            trained = [each for each in parameters if each.requires_grad]
            self.counts_module_calls = _optimized().isdisjoint(map(id, [*trained, *map(main_parameter, trained)]))
        return not self.counts_module_calls


def _optimized() -> set[int]:
    """The ids of the parameters of all live optimizers."""
    objects = gc.get_objects()
    optimizers = (item for item in objects if issubclass(type(item), Optimizer))
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return {*(id(each) for group in groups for each in group["params"]), *map(id, trained_by_engines(objects))}
