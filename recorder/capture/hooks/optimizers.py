"""Follows optimizers and gradient scalers: what an update found, what it left, and whether it was skipped."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import Optimizer

from recorder.capture.ledger.sites import PHASE_MARKERS
from recorder.capture.ledger.values import Value
from recorder.internals.private import add_step_hooks, never_compiled, remove_step_hooks
from recorder.stacks.sources import within_torch
from recorder.stacks.variables import frames_from, variable_name
from recorder.tracefile.schema import MarkFlag, Phase, Role, ValueFlag
from recorder.tracefile.strings import json_number

if TYPE_CHECKING:
    from recorder.session import Session

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Optimizers:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._found: set[int] = set()  # the parameters' values before the running update

    def install(self) -> None:
        add_step_hooks(self._before_step, self._after_step)

    def remove(self) -> None:
        if not _running_steps():  # or torch may be looping over its hooks
            remove_step_hooks(self._before_step, self._after_step)

    def note_scaler_update(self, scale: Value, found_inf: Value) -> None:
        """The inputs of `_amp_update_scale_` are the scale, and whether the update was skipped."""
        self._session.values.settle()
        if scale.measurement and found_inf.measurement:
            rows, skipped = self._session.rows, found_inf.measurement[2] > 0
            rows.add_note("scaler", rows.op_count, {"scale": scale.measurement[2], "skipped": skipped})

    def _is_outermost_step(self) -> bool:
        """The hooks fire again when a subclass calls `super().step()`, and not at all after an exception."""
        return not torch.compiler.is_compiling() and self._session.owns_this_thread() and _running_steps() <= 1

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not self._is_outermost_step():
            return None
        self._session.safely(self._session.steps.before_update)
        # Lightning and LBFGS run forward and backward inside the step, so the update begins after the closure.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._wrap_closure(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap_closure(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def _wrap_closure(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._begin_update(optimizer)
            return loss

        PHASE_MARKERS[run_closure.__code__] = Phase.FORWARD
        return run_closure

    @never_compiled
    def _begin_update(self, optimizer: Optimizer) -> None:
        session = self._session
        if session.is_recording:
            session.safely(self._mark_before, optimizer)
        if not session.is_closed:
            session.listener.before_update(optimizer, session.scalers.gradient_scale(optimizer))

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_outermost_step():
            session = self._session
            if session.is_recording:
                session.safely(self._mark_after, optimizer)
            session.steps.after_update()
            session.listener.after_update(optimizer)
            session.follow_window_after_update()

    def _mark_before(self, optimizer: Optimizer) -> None:
        marks, owner = self._session.marks, self._session.strings.id_of(self._name_of(optimizer))
        self._found = set()
        for name, parameter in self._parameters(optimizer):
            if value := marks.add(Role.PARAMETER, name, parameter, MarkFlag.BEFORE_UPDATE, owner):
                self._found.add(value.index)
            marks.add_gradient(parameter, name, MarkFlag.BEFORE_UPDATE, owner)

    def _mark_after(self, optimizer: Optimizer) -> None:
        session, optimizer_name = self._session, self._name_of(optimizer)
        strings, values, marks = session.strings, session.values, session.marks
        owner = strings.id_of(optimizer_name)
        for name, parameter in self._parameters(optimizer):
            kept = optimizer.state.get(parameter, {})
            state = {key: item for key, item in kept.items() if isinstance(item, torch.Tensor)}
            if parameter.requires_grad and values.read(parameter).index in self._found:
                for tensor in (parameter, *state.values()):  # no op wrote it, but an extension's kernel may have
                    values.verified(tensor)
            marks.add(Role.PARAMETER, name, parameter, MarkFlag.AFTER_UPDATE, owner)
            for key, tensor in state.items():
                state_name = strings.id_of(f"{key} of {strings.text_of(name)}")
                marks.add(Role.STATE, state_name, tensor, MarkFlag.AFTER_UPDATE, owner)
        groups = [_settings(group) for group in optimizer.param_groups]
        facts = {"optimizer": optimizer_name, "type": type(optimizer).__name__, "groups": groups}
        session.rows.add_note("update", session.rows.op_count, facts)

    def _name_of(self, optimizer: Optimizer) -> str:
        if optimizer not in self._names:
            name, taken = variable_name(optimizer) or type(optimizer).__name__, set(self._names.values())
            self._names[optimizer] = f"{name}#{len(taken) + 1}" if name in taken else name
        return self._names[optimizer]

    def _parameters(self, optimizer: Optimizer) -> Iterator[tuple[int, torch.Tensor]]:
        values, strings = self._session.values, self._session.strings
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                name = values.name_of(values.read(parameter, False))
                if not name:
                    fallback = f"{self._name_of(optimizer)}.param_groups[{group_index}][{index}]"
                    known = (name for _, name, tensor in self._session.modules.tensors() if tensor is parameter)
                    name = strings.id_of(next(known, "") or variable_name(parameter) or fallback)
                    values.give_name(parameter, name, ValueFlag.PARAMETER)
                yield name, parameter


def _running_steps() -> int:
    codes = (frame.f_code for frame in frames_from(sys._getframe()))
    return sum(code.co_name == "wrapper" and within_torch(code.co_filename) == "optim/optimizer.py" for code in codes)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    numbers = {key: item for key, item in group.items() if type(item) in (int, float)}
    return {key: json_number(number) for key, number in numbers.items()}
