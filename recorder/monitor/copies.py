"""Keeps tensors and buffers as they were before a step, and puts them back."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from recorder.internals.private import Unobserved
from recorder.internals.tensors import can_be_touched, plain_parts

_SCALAR_TYPES = frozenset({bool, int, float, type(None)})


class Copies:
    """Tensors as they were when this was made."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        with Unobserved():
            self._pairs = [(part, part.clone()) for tensor in tensors for part in plain_parts(tensor)]

    def restore(self) -> None:
        with Unobserved():
            for tensor, copy in self._pairs:
                with torch._C._InferenceMode(tensor.is_inference()):
                    torch._C._set_grad_enabled(False)  # the guard may have turned it on, and puts it back
                    _put_back(tensor, copy)


def _put_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if not can_be_touched(tensor):
        return
    if tensor.shape != copy.shape:  # as a quantization observer resizes its buffers
        tensor.data = copy.clone()
    elif tensor.layout != torch.strided:
        tensor.copy_(copy)
    elif not _is_unchanged(tensor, copy):
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())  # it may be expanded
        tensor[distinct].copy_(copy[distinct])


def _is_unchanged(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    try:
        return torch.equal(tensor, copy)
    except RuntimeError:  # a packed dtype, which can only be copied
        return False


class KeptBuffers:
    """The buffers of some modules, which a step may write into or replace."""

    def __init__(self, owners: Iterable[Module]) -> None:
        self._kept = [(owner, dict(owner._buffers.items()), _scalars_of(owner)) for owner in owners]
        tensors = {id(each): each for _, buffers, _ in self._kept for each in buffers.values() if each is not None}
        self._copies = Copies(tensors.values())

    def rewind(self) -> None:
        self._copies.restore()
        for owner, buffers, attributes in self._kept:
            if replaced := _replaced(owner, buffers):
                for name in replaced:
                    owner._buffers[name] = buffers[name]
                # A cache in a buffer comes with attributes, such as its length, which must stay true of it.
                still_plain = attributes.keys() & vars(owner).keys()  # a None may have become a submodule
                vars(owner).update((name, attributes[name]) for name in still_plain)

    def mend(self) -> None:
        """For when the program has run too since the copies were made: what it replaced stays, unless it is ruined."""
        self._copies.restore()
        self.replace_ruined()

    def replace_ruined(self) -> None:
        """Writes into no tensor, so it is safe while a graph is waiting for its backward pass."""
        with Unobserved():
            for owner, buffers, _ in self._kept:
                for name, present in _replaced(owner, buffers).items():
                    if present is not None and any(map(_is_ruined, plain_parts(present))):
                        owner._buffers[name] = _cast_like(buffers[name], present)


def _replaced(owner: Module, buffers: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
    present = dict(owner._buffers.items())
    return {name: present.get(name) for name, kept in buffers.items() if present.get(name) is not kept}


def _cast_like(kept: torch.Tensor | None, present: torch.Tensor) -> torch.Tensor | None:
    """The program may have cast or moved its model."""
    return kept.to(present.device, present.dtype) if type(kept) is torch.Tensor else kept


def _is_ruined(tensor: torch.Tensor) -> bool:
    """-inf does not count, since masks are made of it."""
    is_readable = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.layout == torch.strided
    return is_readable and not bool((tensor < math.inf).all())


def _scalars_of(owner: Module) -> dict[str, Any]:
    """No other attribute, which might keep a large tensor alive."""
    return {name: item for name, item in vars(owner).items() if type(item) in _SCALAR_TYPES}
