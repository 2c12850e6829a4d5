"""Marks values with their role: loss, parameter, gradient, optimizer state or buffer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.modules import Modules
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.storages import Storage, Value
from recorder.capture.ledger.values import Values
from recorder.capture.trails.births import Strand
from recorder.capture.trails.trails import Trails
from recorder.rules.harm import LOSS, How, may_hold, must_be_finite
from recorder.tracefile.schema import NO_ROW, NO_TEXT, MarkFlag, Role, ValueFlag
from recorder.tracefile.strings import json_number

_pack_mark = packer("marks")
_MAX_RESULT_PARTS = 64
_REQUIRES_GRAD, _NOT_LEAF = int(MarkFlag.REQUIRES_GRAD), int(MarkFlag.NOT_LEAF)
_LOSSES = (Role.ROOT, Role.RESULT)


class Suspect(NamedTuple):
    """A marked value that is not finite, or a loss or gradient that is over `above`."""

    role: Role
    name: int
    flags: int
    numel: int
    nan: int
    inf: int
    peak: float
    is_outside: bool
    strands: tuple[Strand, ...] = ()

    @property
    def unwanted(self) -> list[Strand]:
        """Those of its strands that a tensor in its role does not hold on purpose."""
        if must_be_finite(self.role, self.numel):
            return list(self.strands)
        is_trained = bool(self.flags & _REQUIRES_GRAD)
        return [each for each in self.strands if not may_hold(self.role, each.standing, is_trained=is_trained)]


@dataclass(eq=False)
class Marks:
    """Call inside `Unobserved`."""

    _rows: Rows
    _values: Values
    _backlog: Backlog
    _modules: Modules
    _trails: Trails
    _above: float

    def __post_init__(self) -> None:
        self.begin_step()

    def begin_step(self) -> None:
        self._suspects: list[Suspect] = []
        self.has_root = False
        self._has_model_tensors = False

    def end_replay(self) -> None:
        """The models are the live run's again, and what they hold when the step ends is no part of it."""
        self._suspects, self._has_model_tensors = [], True

    @property
    def suspects(self) -> list[Suspect]:
        self._backlog.settle()
        return self._suspects

    def add(
        self, role: Role, name: int, tensor: torch.Tensor | None, flags: int = 0, optimizer: int = NO_TEXT
    ) -> Value | None:
        value = None
        if tensor is not None:
            if role is Role.ROOT:
                self._values.summarise_in_order(tensor)
            value = self._values.look(tensor)
            if tensor.requires_grad:
                flags |= _REQUIRES_GRAD if tensor.is_leaf else _REQUIRES_GRAD | _NOT_LEAF
            if not (found := value.measurement) or found.kinds or found.peak > self._above:
                self._check(role, name, flags, value)
            self.has_root = self.has_root or role is Role.ROOT
            if (role is Role.PARAMETER or role is Role.STATE) and (storage := value.storage()):
                storage.trusted = True
        index = NO_ROW if value is None else value.index
        self._rows.marks += _pack_mark(self._rows.op_count, role, name, index, optimizer, flags)
        return value

    def _check(self, role: Role, name: int, flags: int, value: Value) -> None:
        self._backlog.when_measured(partial(self._add_if_suspect, role, name, flags, value, value.storage()))

    def _add_if_suspect(self, role: Role, name: int, flags: int, value: Value, storage: Storage | None) -> None:
        found, has_limit = value.measurement, role in _LOSSES or role is Role.GRADIENT
        if found and (found.kinds or (has_limit and found.peak > self._above)):
            nan, pos_inf, neg_inf = found.counts
            numbers = value.layout.numel, nan, pos_inf + neg_inf, found.peak
            strands = self._trails.subject(value, storage).strands
            self._suspects.append(Suspect(role, name, flags, *numbers, bool(value.flags & ValueFlag.OUTSIDE), strands))

    def give_name(self, target: torch.Tensor | torch.nn.Module, name: str) -> None:
        if isinstance(target, torch.nn.Module):
            self._modules.give_name(target, name)
            return
        flags = ValueFlag.NAMED | ValueFlag.PARAMETER if isinstance(target, torch.nn.Parameter) else ValueFlag.NAMED
        self._values.give_name(target, self._rows.strings.id_of(name), flags)
        node: Any = target.grad_fn
        facts = {
            "name": name,
            "value": self._values.read(target).index,
            "requires_grad": target.requires_grad,
            "leaf": target.is_leaf,
            "sequence": None if node is None else node._sequence_nr(),
            "slot": target.output_nr,
        }
        self._rows.add_note("name", self._rows.op_count, facts)

    def add_unscaled_loss(self, loss: Any) -> None:
        """A scaler may excuse a scaled root, but not a loss that was bad before it was scaled."""
        if isinstance(loss, torch.Tensor):
            value = self._values.look(loss)
            self._backlog.settle()
            if (found := value.measurement) and (found.kinds or found.peak > self._above):
                self.add_result(loss)

    def add_gradient(self, leaf: torch.Tensor, name: int, flags: int = 0, optimizer: int = NO_TEXT) -> None:
        has_gradient = leaf.is_leaf or leaf.retains_grad  # reading any other's `grad` warns
        self.add(Role.GRADIENT, name, leaf.grad if has_gradient else None, flags, optimizer)

    def add_result(self, result: Any) -> None:
        for count, (name, part) in enumerate(result_parts(LOSS, result)):
            if count == _MAX_RESULT_PARTS:
                break
            if isinstance(part, torch.Tensor):
                self._values.summarise_in_order(part)
                self.add(Role.RESULT, self._rows.strings.id_of(name), part)
                if name != LOSS:
                    self._trails.read_out(How.RETURNED, part, name)
            else:
                self._rows.add_note("result", self._rows.op_count, {"name": name, "number": json_number(part)})
                if not math.isfinite(part) or abs(part) > self._above:
                    numbers = 1, math.isnan(part), math.isinf(part), abs(part)
                    self._suspects.append(Suspect(Role.RESULT, self._rows.strings.id_of(name), 0, *numbers, False))

    def add_model_tensors(self) -> None:
        """Once a step."""
        if self._has_model_tensors:
            return
        self._has_model_tensors = True
        for role, name, tensor in self._modules.tensors():
            name_id = self._rows.strings.id_of(name)
            self._values.give_name(tensor, name_id, ValueFlag.PARAMETER if role is Role.PARAMETER else 0)
            self.add(role, self._values.name_of(self._values.look(tensor)), tensor)

    @property
    def step_looks_bad(self) -> bool:
        """Whether to keep the evidence, which the analyzer may need even where a scaler excuses the step."""
        return any(must_be_finite(each.role, each.numel) or each.unwanted for each in self.suspects)


def result_parts(name: str, result: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor | float]]:
    """The tensors and floats that a step returned; only its loss, if it says which that is."""
    if isinstance(result, torch.Tensor | float):
        yield name, result
    elif isinstance(result, Mapping) and depth < 3:
        for key in [LOSS] if result.get(LOSS) is not None else list(result):
            yield from result_parts(str(key), result[key], depth + 1)
    elif isinstance(result, list | tuple) and depth < 3:
        for index, part in enumerate(result):
            yield from result_parts(f"{name if depth else 'result'}[{index}]", part, depth + 1)
