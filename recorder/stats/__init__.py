"""Tensor to summary. docs/summaries.md defines the numbers; this module chooses who computes them."""

from collections.abc import Sequence

import torch

from recorder.stats import elements, twin
from recorder.stats.batched import measure_into, new_buffer, read_back
from recorder.stats.rows import Measurement

__all__ = [
    "NATIVE",
    "Measurement",
    "announce_backend",
    "measure",
    "measure_dense",
    "measure_into",
    "new_buffer",
    "plan_for",
    "read_back",
]

NATIVE = False
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def announce_backend() -> None:
    """Call when a recording starts."""


def plan_for(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> object | None:
    return None


def measure_dense(address: int, plan: object) -> Measurement:
    raise TypeError("no plan exists without the native kernel")


def measure(tensor: torch.Tensor) -> Measurement | None:
    try:
        with torch._C.DisableTorchFunction():
            buffer = new_buffer(1, tensor.device)
            if tensor.layout in _SPARSE:
                twin.write_scattered(*elements.stored_elements(tensor), tensor.numel(), buffer[0])
            elif not measure_into(tensor, buffer[0]):
                return None
            return read_back(buffer, 1)[0]
    except Exception:
        return None
