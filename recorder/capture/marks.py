"""Marks values with their role: loss, parameter, gradient, optimizer state or buffer."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from recorder.capture.modules import Modules
from recorder.capture.rows import Rows, json_number, packer
from recorder.capture.values import Value, Values
from recorder.tracefile.schema import NO_ROW, NO_TEXT, Kind, MarkFlag, Role, ValueFlag

_pack_mark = packer("marks")
_MAX_RESULT_PARTS = 64
_REQUIRES_GRAD, _NOT_LEAF = int(MarkFlag.REQUIRES_GRAD), int(MarkFlag.NOT_LEAF)


class Marks:
    """Call inside `Unobserved`."""

    def __init__(self, rows: Rows, values: Values, modules: Modules) -> None:
        self._rows = rows
        self._values = values
        self._modules = modules
        self.non_finite: list[tuple[Role, int, Value | None]] = []  # this step's, each with its name's string id

    def begin_step(self) -> None:
        self.non_finite = []

    def add(
        self, role: Role, name: int, tensor: torch.Tensor | None, flags: int = 0, optimizer: int = NO_TEXT
    ) -> Value | None:
        value = None
        if tensor is not None:
            value = self._values.look(tensor)
            if tensor.requires_grad:
                flags |= _REQUIRES_GRAD if tensor.is_leaf else _REQUIRES_GRAD | _NOT_LEAF
            if value.kinds:
                self.non_finite.append((role, name, value))
            if (role is Role.PARAMETER or role is Role.STATE) and (storage := value.storage()):
                storage.trusted = True
        index = NO_ROW if value is None else value.index
        self._rows.marks += _pack_mark(self._rows.op_count, role, name, index, optimizer, flags)
        return value

    def add_gradient(self, leaf: torch.Tensor, name: int, flags: int = 0, optimizer: int = NO_TEXT) -> None:
        has_gradient = leaf.is_leaf or leaf.retains_grad  # reading any other's `grad` warns
        self.add(Role.GRADIENT, name, leaf.grad if has_gradient else None, flags, optimizer)

    def add_result(self, result: Any) -> None:
        for count, (name, part) in enumerate(_result_parts("loss", result)):
            if count == _MAX_RESULT_PARTS:
                break
            if isinstance(part, torch.Tensor):
                self.add(Role.RESULT, self._rows.strings.id_of(name), part)
            else:
                self._rows.add_note("result", self._rows.op_count, {"name": name, "number": json_number(part)})
                if not math.isfinite(part):
                    self.non_finite.append((Role.RESULT, self._rows.strings.id_of(name), None))

    def add_model_tensors(self) -> None:
        for role, name, tensor in self._modules.tensors():
            name_id = self._rows.strings.id_of(name)
            self._values.give_name(tensor, name_id, ValueFlag.PARAMETER if role is Role.PARAMETER else 0)
            self.add(role, self._values.name_of(self._values.look(tensor)), tensor)

    @property
    def step_looks_bad(self) -> bool:
        """Whether to keep the evidence. A -inf in a model's tensors is most often a mask."""
        return any(
            role in (Role.ROOT, Role.RESULT, Role.GRADIENT) or value is None or value.kinds != Kind.NEG_INF
            for role, _, value in self.non_finite
        )


def _result_parts(name: str, result: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor | float]]:
    """The tensors and floats that a step returned; only its loss, if it says which that is."""
    if isinstance(result, torch.Tensor | float):
        yield name, result
    elif isinstance(result, Mapping) and depth < 3:
        for key in ["loss"] if result.get("loss") is not None else list(result):
            yield from _result_parts(str(key), result[key], depth + 1)
    elif isinstance(result, list | tuple) and depth < 3:
        for index, part in enumerate(result):
            yield from _result_parts(f"{name if depth else 'result'}[{index}]", part, depth + 1)
