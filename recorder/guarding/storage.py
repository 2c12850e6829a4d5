"""Finds the memory behind tensors of any kind. With dispatch off, an op on a tensor that has none kills the process."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from recorder.capture.layouts import PLAIN_TYPES, has_own_dispatch, unwrapped
from recorder.capture.private import Unobserved


def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """The tensors that hold this one's elements, such as a quantized weight's integers and scales."""
    if type(tensor) not in PLAIN_TYPES:
        if hasattr(tensor, "__tensor_flatten__"):
            for name in tensor.__tensor_flatten__()[0]:
                if isinstance(part := getattr(tensor, name), torch.Tensor):
                    yield from plain_parts(part)
            return
        if is_lazy(tensor):
            return
        tensor = unwrapped(tensor)
    if can_be_touched(tensor):
        yield tensor.values() if tensor.is_nested else tensor


def can_be_touched(tensor: torch.Tensor) -> bool:
    """False for a meta tensor, a subclass that only wraps others, and a tensor whose storage FSDP has freed.

    Not `stats.elements.has_memory`, which serves only strided tensors and costs too much for every buffer and step.
    """
    if tensor.is_meta:
        return False
    is_foreign = type(tensor) not in PLAIN_TYPES and has_own_dispatch(tensor)
    if tensor.layout is not torch.strided:
        return not is_foreign
    try:
        storage = tensor.untyped_storage()
        return (storage.nbytes() > 0 or not tensor.numel()) and not (is_foreign and not storage.data_ptr())
    except RuntimeError:
        return False


def zero(gradient: torch.Tensor) -> None:
    with Unobserved():
        if can_be_touched(plain := unwrapped(gradient)):
            plain.zero_()
            return
    if has_own_dispatch(plain):  # only the subclass knows how
        plain.zero_()
