"""Tensor to summary. docs/summaries.md defines the numbers; this module chooses who computes them."""

import os
from collections.abc import Callable, Sequence
from functools import cache

import torch

from recorder.internals.devices import is_batched, on_device
from recorder.stats import elements, sparse_in_torch
from recorder.stats.batched import Flight
from recorder.stats.entries import entries_of
from recorder.stats.extents import Elements, Extent
from recorder.stats.rows import Measurement
from recorder.tracefile.messages import warn

__all__ = [
    "NATIVE",
    "SPARSE",
    "Elements",
    "Extent",
    "Flight",
    "Measurement",
    "announce_backend",
    "measure",
    "measure_dense",
    "plan_for",
    "start",
]

SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_WANTED = os.environ.get("NANANALYZE_NATIVE") != "0"

try:
    import recorder.stats._kernel as _kernel
except ImportError as error:
    _import_error: str | None = str(error)
else:
    _import_error = None

NATIVE = _WANTED and _import_error is None


def measure_dense(address: int, plan: object, /) -> Measurement:
    """Where `plan_for` has given a plan."""
    return Measurement._make(_kernel.measure_dense(address, plan))


def announce_backend() -> None:
    """Call when a recording starts, to take over torch's thread count or say that the C kernel is missing."""
    if NATIVE:
        _kernel.set_threads(torch.get_num_threads())
    elif _WANTED:
        _warn_of_missing_kernel()


@cache
def _warn_of_missing_kernel() -> None:
    warn(
        f"the C kernel is missing ({_import_error}), so recording CPU tensors is many times slower. "
        "Reinstall with a C compiler and Python's headers, or set NANANALYZE_NATIVE=0 to silence this."
    )


def plan_for(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], *, conjugate: bool = False
) -> object | None:
    """What `measure_dense` needs to know of a layout, or None if `measure` has to serve it."""
    if not NATIVE:
        return None
    name = "uint8" if dtype == torch.bool else str(dtype).removeprefix("torch.")
    return _kernel.plan_for(name, tuple(shape), tuple(strides), conjugate)


def measure(tensor: torch.Tensor, on_error: Callable[[Exception], None] | None = None) -> Measurement | None:
    """Summarise a tensor of any kind, waiting for its device. None is "not measured".

    The caller has disabled torch dispatch.
    """
    try:
        with torch._C.DisableTorchFunction():
            return _measure_sparse(tensor) if tensor.layout in SPARSE else _measure_strided(tensor)
    except Exception as error:  # an exotic dtype or subclass, or no memory left for the temporaries
        if (
            on_error is not None
            and type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and not torch._is_functional_tensor(tensor)
        ):
            on_error(error)
        return None


class _MeasuredAtOnce(Flight):
    def __init__(self, batch: Sequence[Elements]) -> None:
        self.event = None
        self._found = [None if (tensor := each.tensor()) is None else measure(tensor) for each in batch]

    def measurements(self) -> list[Measurement | None]:
        return self._found


def start(batch: Sequence[Elements]) -> Flight:
    """Queues the summaries of tensors of one device on its current stream. The caller has disabled torch dispatch."""
    return _MeasuredAtOnce(batch) if batch[0].extent.device.type == "cpu" else Flight(batch)


def _measure_strided(tensor: torch.Tensor) -> Measurement | None:
    if tensor.is_conj() and tensor.is_cpu and not tensor.is_neg() and (stored := elements.stored(tensor)) is not None:
        plan = plan_for(stored.dtype, stored.shape, stored.stride(), conjugate=True)  # which spares a copy
        if plan is not None:
            return measure_dense(stored.data_ptr(), plan)
    dense = elements.plain(tensor)
    if dense is None:
        return None
    if not (dense.is_cpu or is_batched(dense.device)):
        dense = dense.cpu()
    if dense.is_cpu and (plan := plan_for(dense.dtype, dense.shape, dense.stride())) is not None:
        return measure_dense(dense.data_ptr(), plan)
    with on_device(dense.device):
        flight = Flight([Elements.of(dense)])
    flight.wait()
    return flight.measurements()[0]


def _measure_sparse(tensor: torch.Tensor) -> Measurement | None:
    if (entries := entries_of(tensor)) is None:
        return None
    if (plan := plan_for(entries.values.dtype, entries.values.shape, entries.values.stride())) is None:
        return sparse_in_torch.measure(entries)
    from recorder.stats import sparse_in_kernel

    return sparse_in_kernel.measure(entries, plan)
