"""Keeps tensors and buffers as they were before a step, and puts them back."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from recorder.capture.layouts import unwrapped
from recorder.capture.private import Unobserved


class Copies:
    """Tensors as they were when this was made."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        with Unobserved():
            plain = [each if type(each) is torch.Tensor else unwrapped(each) for each in tensors if not is_lazy(each)]
            self._pairs = [(tensor, tensor.clone()) for tensor in plain]

    def restore(self) -> None:
        with Unobserved():
            for tensor, copy in self._pairs:
                with torch._C._InferenceMode(tensor.is_inference()):
                    torch._C._set_grad_enabled(False)  # the guard may have turned it on, and puts it back
                    _put_back(tensor, copy)


def _put_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if tensor.shape != copy.shape:  # as a quantization observer resizes its buffers
        tensor.data = copy.clone()
    elif tensor.layout != torch.strided:
        tensor.copy_(copy)
    elif not tensor.untyped_storage().nbytes():  # FSDP has freed it, and to touch it would crash the process
        return
    elif not torch.equal(tensor, copy):  # an expanded tensor cannot be written
        tensor.copy_(copy)


class KeptBuffers:
    """The buffers of some modules, which a step may write into or replace."""

    def __init__(self, owners: Iterable[Module]) -> None:
        self._kept = [(owner, dict(owner._buffers.items()), vars(owner).copy()) for owner in owners]
        tensors = {id(each): each for _, buffers, _ in self._kept for each in buffers.values() if each is not None}
        self._copies = Copies(tensors.values())

    def rewind(self) -> None:
        self._copies.restore()
        for owner, buffers, attributes in self._kept:
            if replaced := _replaced(owner, buffers):
                for name in replaced:
                    owner._buffers[name] = buffers[name]
                # A cache in a buffer comes with attributes, such as its length, which must stay true of it.
                vars(owner).update((name, item) for name, item in attributes.items() if _is_scalar(item))

    def mend(self) -> None:
        """For when the program has run too since the copies were made: what it replaced stays, unless it is ruined."""
        self._copies.restore()
        with Unobserved():
            for owner, buffers, _ in self._kept:
                for name, present in _replaced(owner, buffers).items():
                    if present is not None and _is_ruined(unwrapped(present)):
                        kept = buffers[name]
                        owner._buffers[name] = None if kept is None else kept.to(present)


def _replaced(owner: Module, buffers: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
    present = dict(owner._buffers.items())
    return {name: present.get(name) for name, kept in buffers.items() if present.get(name) is not kept}


def _is_ruined(tensor: torch.Tensor) -> bool:
    """-inf does not count, since masks are made of it."""
    is_readable = tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_meta
    return is_readable and not bool((tensor.float() < math.inf).all())


def _is_scalar(item: Any) -> bool:
    return item is None or isinstance(item, int | float)
