"""Tells whether models and optimizers still hold what they held, far faster than listing their tensors by name."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from recorder.monitor.holding import parameters_of

_tables_of = attrgetter("_modules", "_parameters", "_buffers")


class Members:
    def __init__(self, parts: Sequence[Module], optimizers: Sequence[Optimizer]) -> None:
        self._parts = parts
        self._optimizers = optimizers
        self._names, self._members = self._read()
        self._has_lazy_members = any(map(is_lazy, self._members))  # they fill in without being replaced

    def is_current(self) -> bool:
        names, members = self._read()
        is_same = names == self._names and len(members) == len(self._members) and all(map(is_, members, self._members))
        return is_same and not self._has_lazy_members

    def _read(self) -> tuple[list[str], list[Any]]:
        names: list[str] = []
        members: list[Any] = []
        for table in filter(None, chain.from_iterable(map(_tables_of, self._parts))):
            names += table.keys()  # a scripted module's tables are not dicts, and cannot be iterated
            members += table.values()
        for optimizer in self._optimizers:
            members += parameters_of(optimizer)
        return names, members
