"""Marks values with their role: loss, parameter, gradient, optimizer state or buffer."""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from recorder.capture.modules import Modules
from recorder.capture.rows import Rows, json_number, packer
from recorder.capture.values import Value, Values
from recorder.tracefile.schema import NO_ROW, NO_TEXT, MarkFlag, Role, ValueFlag

_pack_mark = packer("marks")
_MAX_RESULT_PARTS = 64
_REQUIRES_GRAD, _NOT_LEAF = int(MarkFlag.REQUIRES_GRAD), int(MarkFlag.NOT_LEAF)


_unpack_counts = struct.Struct("<3q").unpack_from
_LOSSES = (Role.ROOT, Role.RESULT)


class Suspect(NamedTuple):
    """A marked value that is not finite, or a loss or gradient that is over `above`."""

    role: Role
    name: int
    flags: int
    numel: int
    nan: int
    inf: int
    neg_inf: int  # also counted in `inf`
    peak: float
    is_outside: bool


class Marks:
    """Call inside `Unobserved`."""

    def __init__(self, rows: Rows, values: Values, modules: Modules, above: float | None = None) -> None:
        self._rows = rows
        self._values = values
        self._modules = modules
        self._above = above or math.inf
        self.begin_step()

    def begin_step(self) -> None:
        self.suspects: list[Suspect] = []
        self.has_root = False
        self._has_model_tensors = False

    def add(
        self, role: Role, name: int, tensor: torch.Tensor | None, flags: int = 0, optimizer: int = NO_TEXT
    ) -> Value | None:
        value = None
        if tensor is not None:
            value = self._values.look(tensor)
            if tensor.requires_grad:
                flags |= _REQUIRES_GRAD if tensor.is_leaf else _REQUIRES_GRAD | _NOT_LEAF
            if (found := value.measurement) and (found[1] or found[2] > self._above):
                self._add_suspect(role, name, flags, value)
            self.has_root = self.has_root or role is Role.ROOT
            if (role is Role.PARAMETER or role is Role.STATE) and (storage := value.storage()):
                storage.trusted = True
        index = NO_ROW if value is None else value.index
        self._rows.marks += _pack_mark(self._rows.op_count, role, name, index, optimizer, flags)
        return value

    def _add_suspect(self, role: Role, name: int, flags: int, value: Value) -> None:
        if value.measurement and (value.kinds or role in _LOSSES or role is Role.GRADIENT):
            nan, pos_inf, neg_inf = _unpack_counts(value.measurement[0])
            numbers = value.layout.numel, nan, pos_inf + neg_inf, neg_inf, value.measurement[2]
            self.suspects.append(Suspect(role, name, flags, *numbers, bool(value.flags & ValueFlag.OUTSIDE)))

    def add_unscaled_loss(self, loss: Any) -> None:
        """A scaler may excuse a scaled root, but not a loss that was bad before it was scaled."""
        if isinstance(loss, torch.Tensor):
            found = self._values.look(loss).measurement
            if found and (found[1] or found[2] > self._above):
                self.add_result(loss)

    def add_gradient(self, leaf: torch.Tensor, name: int, flags: int = 0, optimizer: int = NO_TEXT) -> None:
        has_gradient = leaf.is_leaf or leaf.retains_grad  # reading any other's `grad` warns
        self.add(Role.GRADIENT, name, leaf.grad if has_gradient else None, flags, optimizer)

    def add_result(self, result: Any) -> None:
        for count, (name, part) in enumerate(result_parts("loss", result)):
            if count == _MAX_RESULT_PARTS:
                break
            if isinstance(part, torch.Tensor):
                self.add(Role.RESULT, self._rows.strings.id_of(name), part)
            else:
                self._rows.add_note("result", self._rows.op_count, {"name": name, "number": json_number(part)})
                if not math.isfinite(part) or abs(part) > self._above:
                    numbers = 1, math.isnan(part), math.isinf(part), part == -math.inf, abs(part)
                    self.suspects.append(Suspect(Role.RESULT, self._rows.strings.id_of(name), 0, *numbers, False))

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
        """Whether to keep the evidence. A -inf in a model's tensors is most often a mask."""
        return any(
            each.role in _LOSSES or each.role is Role.GRADIENT or each.nan or each.inf > each.neg_inf
            for each in self.suspects
        )


def result_parts(name: str, result: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor | float]]:
    """The tensors and floats that a step returned; only its loss, if it says which that is."""
    if isinstance(result, torch.Tensor | float):
        yield name, result
    elif isinstance(result, Mapping) and depth < 3:
        for key in ["loss"] if result.get("loss") is not None else list(result):
            yield from result_parts(str(key), result[key], depth + 1)
    elif isinstance(result, list | tuple) and depth < 3:
        for index, part in enumerate(result):
            yield from result_parts(f"{name if depth else 'result'}[{index}]", part, depth + 1)
