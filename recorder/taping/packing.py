"""Puts a call's arguments on the tape: slots for the tensors that it made, and copies of what holds them."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Parameter
from torch.optim import Optimizer

from recorder.internals.generators import GENERATORS, Restore, keep_generator
from recorder.internals.private import Unobserved
from recorder.internals.tensors import memory_of, node_of, size_of
from recorder.loop.listener import LoadedBatch
from recorder.taping.tape import Entry, Slot, Tape

ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, slice, type(None), type(...), torch.dtype, torch.device, torch.Size}
)
_MAX_DEPTH = 8
_MAX_HOLDERS = 512  # in one call, which may be handed a whole trainer
_MAX_REFILLED_BYTES = 4 << 20
_KEPT_AS_THEY_ARE = (type, ModuleType, Enum, Optimizer, GradScaler, BaseException)
_HEAP_TYPE = 1 << 9

Batches = dict[int, tuple["weakref.ref[torch.Tensor]", LoadedBatch]]  # by the tensor's id
Refilled = dict[int, tuple[torch.Tensor, torch.Tensor]]  # likewise: it and its copy


class Borrowed(NamedTuple):
    """A tensor with a graph that no taped call returned. A replay that cannot make it starts a new graph from it."""

    slot: Slot | None
    detached: torch.Tensor


class Exposed(NamedTuple):
    """A slot whose memory NumPy may have written since. The copy counts if the twin differs from it."""

    slot: Slot
    copy: torch.Tensor


class InBatch(NamedTuple):
    batch: LoadedBatch
    item: Any


class Holder(NamedTuple):
    """An object that the call may change, as it does a cache of keys and values."""

    kind: type
    items: Any
    attributes: dict[str, Any]


class Rewound(NamedTuple):
    generator: Any
    restore: Restore


class Packer:
    """For one entry. Call with torch functions disabled."""

    def __init__(self, tape: Tape, entry: Entry, batches: Batches, known: set[int], refilled: Refilled) -> None:
        self._tape, self._entry, self._batches = tape, entry, batches
        self._known = known  # the ids of the outside tensors of the tape before, which have a life of their own
        self._refilled = refilled
        self._holders = 0
        self.tensors: list[torch.Tensor] = []

    def pack(self, item: Any, depth: int = 0) -> Any:
        kind = type(item)
        if kind in ATOMS:
            return item
        if issubclass(kind, torch.Tensor):
            return self._pack_tensor(item)
        if depth > _MAX_DEPTH:
            return item
        if kind is tuple or kind is list:
            return kind([each if type(each) in ATOMS else self.pack(each, depth + 1) for each in item])
        if kind is dict:
            return {key: each if type(each) in ATOMS else self.pack(each, depth + 1) for key, each in item.items()}
        if kind is np.ndarray:
            return item.copy() if item.nbytes <= _MAX_REFILLED_BYTES and self._tape.undo.spend(item.nbytes) else item
        if issubclass(kind, GENERATORS):
            return Rewound(item, keep_generator(item))
        if self._holders < _MAX_HOLDERS and (parts := _parts_of(item)):
            self._holders += 1
            return Holder(kind, self.pack(parts[0], depth + 1), self.pack(parts[1], depth + 1))
        return item

    def _pack_tensor(self, tensor: torch.Tensor) -> Any:
        self.tensors.append(tensor)
        packed: Any = self._tape.slot_of(tensor)
        if packed is not None:
            self._entry.reads.append(packed)
            if packed.memory and _may_be_refilled(tensor, packed.memory()):
                packed = Exposed(packed, self._as_it_is_now(tensor))
        else:
            packed = self._from_outside(tensor) if node_of(tensor) is None else self._borrow(tensor)
        if (loaded := self._batches.get(id(tensor))) and loaded[0]() is tensor:
            self._entry.batches.append(loaded[1])
            return InBatch(loaded[1], packed)
        return packed

    def _from_outside(self, tensor: torch.Tensor) -> torch.Tensor:
        tape, memory = self._tape, memory_of(tensor)
        if id(tensor) not in tape.outside:
            tape.outside[id(tensor)] = tensor
            if id(memory) not in tape.outside_memories and id(tensor) not in self._known:
                tape.held_bytes += 0 if isinstance(tensor, Parameter) else size_of(tensor)
            tape.outside_memories.add(id(memory))
        return self._as_it_is_now(tensor) if memory is not None and _may_be_refilled(tensor, memory) else tensor

    def _as_it_is_now(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._refilled and self._tape.undo.spend(size_of(tensor)):
            with Unobserved():
                self._refilled[id(tensor)] = tensor, tensor.clone()  # held, so that its id stays taken
        return self._refilled[id(tensor)][1] if id(tensor) in self._refilled else tensor

    def _borrow(self, tensor: torch.Tensor) -> Borrowed:
        tape = self._tape
        slot = _leak_of(tensor, tape.entries)
        if slot is None and tape.earlier is not None:
            slot = tape.earlier.slot_of(tensor) or _leak_of(tensor, tape.earlier.entries)
        if slot is not None:
            self._entry.reads.append(slot)
        with Unobserved():
            return Borrowed(slot, tensor.detach())


def _may_be_refilled(tensor: torch.Tensor, memory: torch.UntypedStorage) -> bool:
    """NumPy writes such memory unseen. A worker's batch is shared memory, which nobody writes again."""
    is_foreign = not memory.resizable() and tensor.is_cpu and not (tensor.requires_grad or memory.is_shared())
    return is_foreign and size_of(tensor) <= _MAX_REFILLED_BYTES


def _leak_of(tensor: torch.Tensor, entries: list[Entry]) -> Slot | None:
    node: Any = tensor.grad_fn
    number = node._sequence_nr()
    for entry in reversed(entries):
        if (box := entry.box) and box.first_node <= number:
            if number >= box.end_node:
                break
            key = (number - box.first_node, tensor.output_nr)
            return box.leaks.get(key) or box.leaks.setdefault(key, Slot(tensor, entry.place, is_checked=False))
    return None


@lru_cache(1024)
def _can_be_rebuilt(kind: type) -> bool:
    """Whether all that its objects hold is in their items and their `__dict__`."""
    bases = [base for base in kind.__mro__ if base not in (object, tuple, list, dict, OrderedDict)]
    is_plain = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in bases)
    is_special = issubclass(kind, _KEPT_AS_THEY_ARE) or any(name in vars(base) for base in bases for name in _SPECIAL)
    try:
        return is_plain and not is_special and blank(kind, ()) is not None
    except TypeError:  # abstract, or written in C
        return False


_SPECIAL = ("__del__", "__call__")


def blank(kind: type, items: Iterable[Any]) -> Any:
    """An object that no constructor has run on."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    base: Any = next(base for base in (OrderedDict, dict, list, object) if issubclass(kind, base))
    made = base.__new__(kind)
    if base is list:
        list.extend(made, items)
    elif base is not object:
        for key, item in dict(items).items():
            base.__setitem__(made, key, item)
    return made


def _parts_of(item: Any) -> tuple[Any, dict[str, Any]] | None:
    """Its items and its attributes. None for what is passed on as it is."""
    kind: type = type(item)
    if not _can_be_rebuilt(kind):
        return None
    attributes = object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else {}
    if issubclass(kind, dict):
        return dict(OrderedDict.items(item) if issubclass(kind, OrderedDict) else dict.items(item)), attributes
    if issubclass(kind, tuple | list):
        return tuple(item), attributes
    return ((), attributes) if attributes else None


def tensors_in(item: Any) -> list[torch.Tensor]:
    """In an order that a replay's result repeats."""
    if type(item) is torch.Tensor:
        return [item]
    found: list[torch.Tensor] = []
    level, holders = [item], 0
    for _ in range(_MAX_DEPTH):
        inner: list[Any] = []
        for each in level:
            if (kind := type(each)) in ATOMS:
                continue
            if kind is torch.Tensor or issubclass(kind, torch.Tensor):
                found.append(each)
            elif issubclass(kind, tuple | list):
                inner += each
            elif issubclass(kind, dict):
                inner += dict.values(each)
            elif holders < _MAX_HOLDERS and (parts := _parts_of(each)):
                holders += 1
                inner += parts[1].values()
        if not (level := inner):
            break
    return found
