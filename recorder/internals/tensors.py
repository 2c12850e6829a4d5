"""Finds the memory behind tensors of any kind. With dispatch off, an op on a tensor that has none kills the process."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from recorder.internals.private import Unobserved

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """A nested tensor has no one shape, so it is given its element count."""
    return (int(tensor.numel()),) if tensor.is_nested else tuple(map(int, tensor.shape))


def size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def kind_of(tensor: torch.Tensor) -> str:
    """What sort of tensor one without plain storage is."""
    if tensor.is_nested:
        return "nested"
    return type(tensor).__name__ if tensor.layout is torch.strided else str(tensor.layout).removeprefix("torch.")


def unwrapped(tensor: Any) -> Any:
    """The one plain tensor inside a wrapper subclass, such as a DTensor's local shard; otherwise the tensor."""
    while hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        inner = [part for part in parts if isinstance(part, torch.Tensor)]
        if len(inner) != 1:
            break
        tensor = inner[0]
    if type(tensor) in PLAIN_TYPES or has_own_dispatch(tensor):
        return tensor
    with Unobserved():  # a subclass's `__torch_function__` must not see the recorder's questions
        return torch.Tensor.as_subclass(tensor, torch.Tensor)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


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


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # sparse, or one of functorch's wrappers
        return None


def node_of(tensor: torch.Tensor) -> Any:
    """Its `grad_fn`, which raises for a view that was taken without grad once its base has been written."""
    try:
        return tensor.grad_fn if tensor.requires_grad else None
    except RuntimeError:
        return None


def is_trained_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.requires_grad and tensor.is_leaf
    except RuntimeError:  # see `node_of`
        return False


def zero(gradient: torch.Tensor) -> None:
    with Unobserved():
        if can_be_touched(plain := unwrapped(gradient)):
            plain.zero_()
            return
    if has_own_dispatch(plain):  # only the subclass knows how
        plain.zero_()
