"""Marks what each update found, and what it left."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from recorder.capture.gate import Gate
from recorder.capture.ledger.modules import Modules
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.capture.steps.marks import Marks
from recorder.loop.listener import Listener
from recorder.stacks.variables import variable_name
from recorder.tracefile.schema import MarkFlag, Role, ValueFlag
from recorder.tracefile.strings import json_number


@dataclass(eq=False)
class Optimizers(Listener):
    _gate: Gate
    _rows: Rows
    _values: Values
    _modules: Modules
    _marks: Marks

    def __post_init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._found: set[int] = set()  # the parameters' values before the running update

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        if self._gate.is_recording:
            self._gate.safely(self._marks.add_unscaled_loss, loss)

    def loss_released(self, loss: torch.Tensor) -> None:
        if self._gate.is_recording:
            self._gate.safely(self._marks.add_result, loss)

    def scale_used(self, scale: float, *, is_skipped: bool) -> None:
        if self._gate.is_recording:
            self._gate.safely(partial(self._rows.add_scaler_note, scale, skipped=is_skipped))

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        if self._gate.is_recording:
            self._gate.safely(self._mark_before, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._gate.is_recording:
            self._gate.safely(self._mark_after, optimizer)

    def _mark_before(self, optimizer: Optimizer) -> None:
        marks, owner = self._marks, self._rows.strings.id_of(self._name_of(optimizer))
        self._found = set()
        for name, parameter in self._parameters(optimizer):
            if value := marks.add(Role.PARAMETER, name, parameter, MarkFlag.BEFORE_UPDATE, owner):
                self._found.add(value.index)
            marks.add_gradient(parameter, name, MarkFlag.BEFORE_UPDATE, owner)

    def _mark_after(self, optimizer: Optimizer) -> None:
        optimizer_name = self._name_of(optimizer)
        strings, values, marks = self._rows.strings, self._values, self._marks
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
        self._rows.add_note("update", self._rows.op_count, facts)

    def _name_of(self, optimizer: Optimizer) -> str:
        if optimizer not in self._names:
            name, taken = variable_name(optimizer) or type(optimizer).__name__, set(self._names.values())
            self._names[optimizer] = f"{name}#{len(taken) + 1}" if name in taken else name
        return self._names[optimizer]

    def _parameters(self, optimizer: Optimizer) -> Iterator[tuple[int, torch.Tensor]]:
        values, strings = self._values, self._rows.strings
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                name = values.name_of(values.read(parameter, False))
                if not name:
                    fallback = f"{self._name_of(optimizer)}.param_groups[{group_index}][{index}]"
                    known = (name for _, name, tensor in self._modules.tensors() if tensor is parameter)
                    name = strings.id_of(next(known, "") or variable_name(parameter) or fallback)
                    values.give_name(parameter, name, ValueFlag.PARAMETER)
                yield name, parameter


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A schedule may leave NumPy's numbers."""
    numbers: dict[str, Any] = {key: item for key, item in group.items() if isinstance(item, Real)}
    return {
        key: item if type(item) is int else json_number(float(item))
        for key, item in numbers.items()
        if type(item) is not bool
    }
