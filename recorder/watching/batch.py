"""The arguments of one call, kept as they came, since a step may pop from its batch or write into it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from recorder.internals.tensors import size_of
from recorder.monitor.copies import Copies

_MAX_DEPTH = 6
_MAX_SAVED_TENSORS = 256


class Batch:
    def __init__(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], budget: int) -> None:
        self.args, self.kwargs = args, kwargs
        self._tensors: list[tuple[str, torch.Tensor]] = []
        self._containers: list[tuple[Any, Any]] = []
        for place, item in enumerate(args):
            self._collect(names[place] if place < len(names) else f"args[{place}]", item, 0)
        for name, item in kwargs.items():
            self._collect(name, item, 0)
        self._copies = Copies(self._within(budget))

    def restore(self) -> None:
        self._copies.restore()
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            elif container.keys() != contents.keys() or any(container[key] is not contents[key] for key in contents):
                container.clear()
                container.update(contents)

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """Those that a trace names and saves."""
        return self._tensors[:_MAX_SAVED_TENSORS]

    def _within(self, budget: int) -> Iterator[torch.Tensor]:
        """What is larger is a data set, not a batch."""
        for _, tensor in self._tensors:
            if (size := size_of(tensor)) <= budget and not tensor.is_nested:
                budget -= size
                yield tensor

    def _collect(self, name: str, item: Any, depth: int) -> None:
        if isinstance(item, torch.Tensor):
            self._tensors.append((name, item))
            return
        if isinstance(item, Iterator) and depth == 0:
            raise TypeError(f"the argument `{name}` is an iterator, which cannot be rewound; pass a list instead")
        if depth == _MAX_DEPTH:
            return
        if isinstance(item, list):
            self._containers.append((item, list(item)))
        elif isinstance(item, MutableMapping):
            self._containers.append((item, dict(item)))
        for label, part in _parts(item):
            self._collect(name + label, part, depth + 1)


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in item.items())
    elif isinstance(item, list | tuple) and item and not isinstance(item[0], int | float | str):
        yield from ((f"[{place}]", part) for place, part in enumerate(item))
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        yield from ((f".{field.name}", getattr(item, field.name, None)) for field in dataclasses.fields(item))


def positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
