"""Copies of tensors that keep their strides, since a kernel's rounding can depend on them. Call inside `Unobserved`."""

from collections.abc import Sequence
from typing import Any

import torch

from recorder.capture.ledger.layouts import Layout
from recorder.internals.tensors import unwrapped


def _is_sparse_view(layout: Layout) -> bool:
    """Such as one column of a large table, whose span would be mostly other data."""
    return layout.span > 4 * layout.numel + 1024


def saved_size(layout: Layout) -> int:
    return (layout.numel if _is_sparse_view(layout) else layout.span) * layout.itemsize


def _alias(tensor: Any, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The tensor's memory in another geometry, without the lazy conjugate and negative bits."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)


def copy_of(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    tensor = unwrapped(tensor)
    if _is_sparse_view(layout):
        return _alias(tensor, tensor.shape, tensor.stride()).clone()
    return _alias(tensor, [layout.span], [1]).clone().as_strided(tensor.shape, tensor.stride())


def saved_form(tensor: torch.Tensor, layout: Layout) -> tuple[str, bytes]:
    """The form and the data of a `tensor` note."""
    tensor = unwrapped(tensor)
    if _is_sparse_view(layout):
        form, elements = "packed", _alias(tensor, tensor.shape, tensor.stride()).contiguous().view(-1)
    else:
        form, elements = "span", _alias(tensor, [layout.span], [1])
    # Through a copy, because `numpy()` would make the user's storage unresizable.
    return form, elements.to("cpu", copy=True).view(torch.uint8).numpy().tobytes()
