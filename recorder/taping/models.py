"""What a box must keep of a module and its parts. The walk through them is made again only when they have changed."""

from collections.abc import Iterator
from itertools import chain
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module, Parameter

from recorder.monitor.generators import GENERATORS
from recorder.stacks.modules import is_built
from recorder.stacks.sources import origin_of

_TORCHS_OWN = frozenset(vars(Module()))
_CHANGEABLE = (torch.Tensor, list, dict, *GENERATORS)
_SHARDED = ("FSDPModule", "FullyShardedDataParallel", "DTensor")


class Model:
    def __init__(self, root: Module) -> None:
        self.root = root
        self.parts = parts = [part for part in root.modules() if is_built(part)]
        self.parameters: list[torch.Tensor] = list(root.parameters())
        # `functional_call` puts other tensors in the place of the parameters.
        lent = [part._parameters for part in parts if not all(map(_is_parameter, part._parameters.values()))]
        own_tables = [*map(vars, parts), *(part._buffers for part in parts if part._buffers), *lent]
        self.tables: list[dict[str, Any]] = [table for table in own_tables if isinstance(table, dict)]
        self.changeable = [
            [key for key, item in table.items() if key not in _TORCHS_OWN and isinstance(item, _CHANGEABLE)]
            for table in self.tables
        ]
        self.scripted_buffers = [
            each for part in parts if not isinstance(part._buffers, dict) for each in part.buffers()
        ]
        self.talks_to_ranks = any(map(_talks_to_ranks, [*parts, *self.parameters]))
        members = (table for part in parts for table in (part._modules, part._parameters))
        self._members: list[dict[str, Any]] = [table for table in members if isinstance(table, dict)]
        self._kept = list(_values(self._members))  # so that their ids stay taken
        self._ids, self._types = list(map(id, self._kept)), list(map(type, _values(self.tables)))

    def is_current(self) -> bool:
        return self._ids == list(map(id, _values(self._members))) and self._types == list(
            map(type, _values(self.tables))
        )

    def statistics(self) -> Iterator[torch.Tensor]:
        """The buffers of those parts that have weights, which keep what they have seen with them."""
        return (buffer for part in self.parts if part._parameters for buffer in part.buffers(recurse=False))

    def stored(self) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
        """Buffers and plain attributes."""
        for table, keys in zip(self.tables, self.changeable, strict=True):
            for key in keys:
                if isinstance(item := table.get(key), torch.Tensor):
                    yield table, key, item


def _values(tables: list[dict[str, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, tables))


def _is_parameter(item: object) -> bool:
    return item is None or isinstance(item, Parameter)


def _talks_to_ranks(member: object) -> bool:
    is_synchronised = isinstance(member, torch.nn.SyncBatchNorm) and torch.distributed.is_initialized()
    return is_synchronised or any(base.__name__ in _SHARDED for base in type(member).__mro__)


def variables_of(function: object) -> Iterator[tuple[Any, str | None, object]]:
    """What the user's function can reach by name: a cell or its globals, the name among those, and what it holds."""
    if isinstance(function, MethodType):
        yield None, None, function.__self__
        function = function.__func__
    if not isinstance(function, FunctionType) or origin_of(function.__code__.co_filename) != "user":
        return
    for cell in function.__closure__ or ():
        try:
            yield cell, None, cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    for name in _names_in(function.__code__) & function.__globals__.keys():
        yield function.__globals__, name, function.__globals__[name]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
