"""Copies of tensors that keep their strides, since a kernel's rounding can depend on them. Call inside `Unobserved`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from recorder.capture.ledger.layouts import Layout
from recorder.capture.ledger.storages import Value
from recorder.internals.tensors import unwrapped
from recorder.stats import Elements


def _is_sparse_view(layout: Layout) -> bool:
    """Such as one column of a large table, whose span would be mostly other data."""
    return layout.span > 4 * layout.numel + 1024


def saved_size(layout: Layout) -> int:
    return (layout.numel if _is_sparse_view(layout) else layout.span) * layout.itemsize


def _alias(tensor: Any, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The tensor's memory in another geometry, without the lazy conjugate and negative bits."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)


def copies_of(sources: dict[Value, Elements]) -> dict[Value, Elements]:
    """Those of one dtype and device take one launch. What has been freed, or finds no memory, is left out."""
    copies: dict[Value, Elements] = {}
    groups: dict[object, dict[Value, torch.Tensor]] = {}
    with suppress(torch.OutOfMemoryError):
        for value, source in sources.items():
            if (tensor := source.tensor()) is None:
                continue
            if _is_sparse_view(value.layout):
                copies[value] = Elements.of(tensor.clone())
            else:
                spans = groups.setdefault((tensor.dtype, tensor.device), {})
                spans[value] = _alias(tensor, [source.extent.span], [1])
        for spans in groups.values():
            joined = torch.cat([span.view(torch.uint8) if span.itemsize == 1 else span for span in spans.values()])
            offset = 0
            for value, span in spans.items():
                copies[value] = Elements(sources[value].extent, joined.untyped_storage(), offset)
                offset += len(span)
    return copies


def saved_form(tensor: torch.Tensor, layout: Layout) -> tuple[str, bytes]:
    """The form and the data of a `tensor` note."""
    tensor = unwrapped(tensor)
    if _is_sparse_view(layout):
        form, elements = "packed", _alias(tensor, tensor.shape, tensor.stride()).contiguous().view(-1)
    else:
        form, elements = "span", _alias(tensor, [layout.span], [1])
    # Through a copy, because `numpy()` would make the user's storage unresizable.
    return form, elements.to("cpu", copy=True).view(torch.uint8).numpy().tobytes()
