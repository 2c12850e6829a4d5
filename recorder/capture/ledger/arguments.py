"""Splits a call into its tensors, its floats, and a form that holds all the rest and seldom changes."""

import copy
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, cast

import torch

from recorder.internals.operators import Operator
from recorder.tracefile.schema import OperandFlag
from recorder.tracefile.strings import Strings, to_json

_MAX_FORMS = 2_000
_TENSOR, _FLOAT, _COMPLEX, _TRUE, _FALSE = (object() for _ in range(5))  # True must not share a key with 1
_TORCH_KINDS = {
    torch.dtype: "dtype",
    torch.device: "device",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}
_OWN_KEYS = frozenset({int, str, type(None), *_TORCH_KINDS})


def split(arguments: Iterable[Any], tensors: list[torch.Tensor], scalars: list[float]) -> tuple[Any, ...]:
    """Collects the tensors and floats, and returns a hashable key for everything else."""
    key: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind in _OWN_KEYS:
            key.append(argument)
        elif isinstance(argument, torch.Tensor):
            tensors.append(argument)
            key.append(_TENSOR)
        elif kind is bool:
            key.append(_TRUE if argument else _FALSE)
        elif isinstance(argument, float):
            scalars.append(argument)
            key.append(_FLOAT)
        elif isinstance(argument, list | tuple):
            key.append(split(argument, tensors, scalars))
        elif isinstance(argument, complex):
            scalars += (argument.real, argument.imag)
            key.append(_COMPLEX)
        else:
            key.append(kind)
    return tuple(key)


def tensors_in(item: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    split((item,), tensors, [])
    return tensors


def arguments_by_name(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: item for argument, item in zip(operator.arguments, args, strict=False)} | kwargs


class Form:
    """A call of an operator, apart from which tensors and floats it got."""

    def __init__(self, operator: Operator, key: tuple[Any, ...], keywords: tuple[str, ...], strings: Strings) -> None:
        self._key, self._keywords = key, keywords
        self._tensors, self._scalars = count(), count()
        names = [argument.name for argument in operator.arguments] or [f"arg{index}" for index in range(len(key))]
        given = dict(zip([*names[: len(key) - len(keywords)], *keywords], map(self._encode, key), strict=True))
        defaults = {a.name: a.default_value for a in operator.arguments if a.has_default_value()}
        encoded = {name: given.get(name, defaults.get(name)) for name in (names if operator.arguments else given)}
        self.string_id = strings.id_of(to_json(encoded))
        self.arguments = encoded
        self.is_non_blocking = bool(encoded.get("non_blocking"))
        # For each tensor: its argument's name, its place in that argument if it is a list, and what is done to it.
        self.names: list[str] = []
        self.lanes: list[int | None] = []
        for name, argument in given.items():
            for lane in _tensor_lanes(argument, None):
                self.names.append(name)
                self.lanes.append(lane)
        self.access = [int(operator.access(name, encoded)) for name in self.names]
        self.written = [place for place, access in enumerate(self.access) if access & OperandFlag.WRITTEN]
        self.divisors = [place for place, name in enumerate(self.names) if name in ("other", "tensor2")]

    def without_reading(self, places: tuple[int, ...]) -> "Form":
        form = copy.copy(self)
        form.access = [
            each & ~OperandFlag.READ.value if place in places else each for place, each in enumerate(self.access)
        ]
        return form

    def rebuild(self, tensors: list[torch.Tensor], scalars: list[float]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords of a call in this form. It undoes `split`."""
        arguments = _joined(self._key, iter(tensors), iter(scalars))
        placed = len(arguments) - len(self._keywords)
        return arguments[:placed], dict(zip(self._keywords, arguments[placed:], strict=True))

    def _encode(self, item: Any) -> Any:
        if item is _TENSOR:
            return {"tensor": next(self._tensors)}
        if item is _FLOAT:
            return {"scalar": next(self._scalars)}
        if item is _COMPLEX:
            real, _imaginary = next(self._scalars), next(self._scalars)
            return {"complex": real}
        if item is _TRUE or item is _FALSE:
            return item is _TRUE
        if isinstance(item, tuple):
            return [self._encode(part) for part in item]
        if isinstance(item, type):
            return {"opaque": item.__name__}
        if type(item) in _TORCH_KINDS:
            return {_TORCH_KINDS[type(item)]: str(item).removeprefix("torch.")}
        return item


def _joined(item: Any, tensors: Iterator[torch.Tensor], scalars: Iterator[float]) -> Any:
    if isinstance(item, tuple):
        return [_joined(part, tensors, scalars) for part in item]
    if item is _TENSOR or item is _FLOAT:
        return next(tensors if item is _TENSOR else scalars)
    if item is _COMPLEX:
        return complex(next(scalars), next(scalars))
    return item is _TRUE if item is _TRUE or item is _FALSE else item


def _tensor_lanes(encoded: Any, lane: int | None) -> Iterable[int | None]:
    if isinstance(encoded, list):
        for place, item in enumerate(encoded):
            yield from _tensor_lanes(item, place)
    elif isinstance(encoded, dict) and "tensor" in encoded:
        yield lane


def form_of(operator: Operator, key: tuple[Any, ...], keywords: tuple[str, ...], strings: Strings) -> Form:
    if form := operator.forms.get((key, keywords)):
        return cast(Form, form)
    if len(operator.forms) > _MAX_FORMS:  # such as `data[i]` for every i
        operator.forms.clear()
    form = operator.forms[key, keywords] = Form(operator, key, keywords, strings)
    return form
