"""Sparse tensors' summaries from the C kernel. Import it only where that is built."""

from typing import Final

import torch

from recorder.stats import _kernel
from recorder.stats.entries import Entries
from recorder.stats.rows import Measurement

_MOST_REMEMBERED: Final = 256
# A sparse tensor is measured at every read, and adding up its duplicates costs far more than recognising it.
_merged: dict[tuple[object, ...], Measurement | None] = {}


def measure(entries: Entries, plan: object) -> Measurement | None:
    """`plan` is that of the values. Indices that do not fit the shape raise an error."""
    if found := _call(entries, plan, merge=False):
        return found
    layout = (entries.numel, entries.sizes, entries.steps, entries.run, entries.run_step)
    lines = (entries.lines.step, _identity(entries.lines.starts)) if entries.lines else ()
    key = (*layout, *lines, _identity(entries.indices), _identity(entries.values, plan))
    if (found := _merged.get(key)) is None:
        if len(_merged) >= _MOST_REMEMBERED:
            _merged.clear()
        found = _merged[key] = _call(entries, plan, merge=True)
    return found


def _identity(tensor: torch.Tensor, plan: object = None) -> tuple[object, ...]:
    plan = plan or _kernel.plan_for(f"int{8 * tensor.element_size()}", tuple(tensor.shape), tensor.stride())
    return tensor.dtype, tensor.shape, _kernel.measure_dense(tensor.data_ptr(), plan)[0]


def _call(entries: Entries, plan: object, *, merge: bool) -> Measurement | None:
    values, indices, lines = entries.values, entries.indices, entries.lines
    size = indices.element_size()
    found = _kernel.measure_sparse(
        (values.data_ptr(), plan, values.dtype == torch.bool),
        (indices.data_ptr(), size, indices.stride(0) * size, indices.stride(1) * size),
        (entries.numel, indices.shape[1], entries.run, entries.run_step),
        (entries.sizes, entries.steps),
        (lines.starts.data_ptr(), len(lines.starts), lines.starts.shape[1] - 1, lines.step) if lines else (0, 0, 0, 0),
        merge,
    )
    return Measurement._make(found) if found else None
