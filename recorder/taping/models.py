"""What a box must keep of a module and its parts. The walk through them is made again only when they have changed."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from recorder.capture.fastpath.twins import still_hold
from recorder.internals.generators import GENERATORS
from recorder.internals.tensors import memory_of
from recorder.loop.frameworks.megatron import main_gradient
from recorder.stacks.modules import is_built
from recorder.stacks.sources import origin_of
from recorder.taping.frameworks import why_unreplayable

_TORCHS_OWN = frozenset(vars(Module()))
_CHANGEABLE = (torch.Tensor, list, dict, *GENERATORS)
_SHARDED = ("FSDPModule", "FullyShardedDataParallel", "DTensor")


class Attributes(NamedTuple):
    """A module's `__dict__` or its buffers, with a copy. The items under `changeable` are packed on a tape."""

    table: dict[str, Any]
    kept: dict[str, Any]
    changeable: Sequence[str] = ()


class Model:
    """Most tables hold only settings, so one copy serves until a comparison of addresses shows a change."""

    def __init__(self, root: Module) -> None:
        self.root = root
        self._parts = parts = [part for part in root.modules() if is_built(part)]
        self.parameters: list[torch.Tensor] = list(root.parameters())
        self.scripted_buffers = [
            each for part in parts if not isinstance(part._buffers, dict) for each in part.buffers()
        ]
        self.talks_to_ranks = any(map(_talks_to_ranks, [*parts, *self.parameters]))
        self.refusal = next(filter(None, map(why_unreplayable, self.parameters)), None)
        self.gradient_buffers = {memory_of(each) for each in map(main_gradient, self.parameters) if each is not None}
        # `functional_call` puts other tensors in the place of the parameters.
        self.lent = lent = [
            part._parameters for part in parts if not all(map(_is_parameter, part._parameters.values()))
        ]
        self._tables = _dicts([*map(vars, parts), *(part._buffers for part in parts), *lent, *_settings(parts)])
        self._member_tables = _dicts(table for part in parts for table in (part._modules, part._parameters))
        self._members = _values(self._member_tables)
        self.restless: list[dict[str, Any]] = []
        self.calm: list[Attributes] = []
        self._sort_tables()

    def refresh(self) -> bool:
        """False once a part or a parameter has come or gone."""
        if not still_hold(self._member_tables, self._members):
            return False
        self._sort_tables_if_changed()
        return True

    def _sort_tables_if_changed(self) -> None:
        if not still_hold(self._calm_tables, self._calm_items):
            self._sort_tables()

    def _sort_tables(self) -> None:
        restless = {*map(id, self.restless), *(id(table) for table, kept, _ in self.calm if _has_changed(table, kept))}
        self.restless = [table for table in self._tables if id(table) in restless or changeable_in(table)]
        restless = set(map(id, self.restless))
        self._calm_tables = [table for table in self._tables if id(table) not in restless]
        self._calm_items = _values(self._calm_tables)
        self.calm = [Attributes(table, dict(table)) for table in self._calm_tables]

    def statistics(self) -> Iterator[torch.Tensor]:
        """The buffers of those parts that have weights, which keep what they have seen with them."""
        return (buffer for part in self._parts if part._parameters for buffer in part.buffers(recurse=False))

    def stored(self) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
        """Buffers and plain attributes."""
        self._sort_tables_if_changed()
        for table in self.restless:
            for key in table.keys() - _TORCHS_OWN:
                if isinstance(item := table[key], torch.Tensor):
                    yield table, key, item


def changeable_in(table: dict[str, Any]) -> list[str]:
    return [key for key, item in table.items() if key not in _TORCHS_OWN and issubclass(type(item), _CHANGEABLE)]


def _settings(parts: list[Module]) -> Iterable[dict[str, Any]]:
    """The attributes of objects such as `args`, which the loop may change between a call and its replay."""
    holders = (item for part in parts for item in vars(part).values() if is_plain_holder(type(item)))
    return {id(holder): vars(holder) for holder in holders}.values()


@lru_cache(1024)
def is_the_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return origin_of(file) == "user" if file else kind.__module__ == "__main__"


def is_plain_holder(kind: type) -> bool:
    """A library's object may serve other threads, so it is neither rewound nor put back."""
    is_own = kind.__dictoffset__ != 0 and is_the_users(kind) and not issubclass(kind, (Module, torch.Tensor, type))
    return is_own or kind in (SimpleNamespace, Namespace)


def _has_changed(table: dict[str, Any], kept: dict[str, Any]) -> bool:
    """But for `train` and `eval`, after which it is calm again."""
    return table.keys() != kept.keys() or any(item is not kept[key] for key, item in table.items() if key != "training")


def _dicts(tables: Iterable[Any]) -> list[dict[str, Any]]:
    """A scripted module's tables are none."""
    return [table for table in tables if isinstance(table, dict)]


def _values(tables: list[dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, tables)))


def _is_parameter(item: object) -> bool:
    return item is None or isinstance(item, Parameter)


def _talks_to_ranks(member: object) -> bool:
    is_synchronised = isinstance(member, torch.nn.SyncBatchNorm) and torch.distributed.is_initialized()
    return is_synchronised or any(base.__name__ in _SHARDED for base in type(member).__mro__)


def variables_of(function: object) -> Iterator[tuple[Any, str | None, object]]:
    """What the user's function can reach by name: a cell or its globals, the name among those, and what it holds."""
    if isinstance(function, partial):
        yield from ((None, None, item) for item in (function.func, *function.args, *function.keywords.values()))
    if isinstance(function, MethodType):
        yield None, None, function.__self__
        function = function.__func__
    if not isinstance(function, FunctionType) or origin_of(function.__code__.co_filename) != "user":
        return
    yield from ((None, None, item) for item in function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            yield cell, None, cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    for name in _names_in(function.__code__) & function.__globals__.keys():
        yield function.__globals__, name, function.__globals__[name]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
