"""A tensor's dtype, device, shape and strides, with everything that follows from them."""

import math
from typing import Any

import torch

from recorder import stats
from recorder.internals.tensors import shape_of
from recorder.tracefile.strings import Strings, to_json


class Layout:
    __slots__ = (
        "dtype",
        "extent",
        "is_dense",
        "is_inexact",
        "is_late",
        "is_plain",
        "itemsize",
        "long_dims",
        "numel",
        "plan",
        "safe_peak",
        "span",
        "string_id",
    )

    def __init__(self, tensor: torch.Tensor, kind: str, strings: Strings, is_late: bool) -> None:
        self.is_dense = kind == "dense"
        self.is_late = self.is_dense and is_late  # whether its summaries arrive later
        self.extent = stats.Extent(tensor) if self.is_dense else None
        self.dtype = dtype = tensor.dtype
        self.itemsize = dtype.itemsize
        shape = shape_of(tensor)
        strides = tensor.stride() if self.is_dense else None
        self.numel = math.prod(shape)
        self.long_dims = sum(size > 1 for size in shape)
        self.is_inexact = dtype.is_floating_point or dtype.is_complex
        self.span = self.extent.span if self.extent else min(self.numel, 1)
        lazy_bits = {name: True for name, bit in (("conj", tensor.is_conj()), ("neg", tensor.is_neg())) if bit}
        self.is_plain = self.is_dense and not (dtype.is_complex or lazy_bits)
        is_read_in_place = self.is_plain and tensor.is_cpu and not self.is_late
        self.plan = stats.plan_for(dtype, shape, tensor.stride()) if is_read_in_place else None
        self.safe_peak = _safe_peak(dtype)
        facts: dict[str, Any] = {
            "dtype": str(dtype).removeprefix("torch."),
            "device": str(tensor.device),
            "shape": shape,
            "strides": strides,
            "itemsize": self.itemsize,
            "kind": kind,
        }
        self.string_id = strings.id_of(to_json(facts | lazy_bits))


def _safe_peak(dtype: torch.dtype) -> float:
    """No sum of products of three numbers below this overflows the dtype."""
    if dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        return float((torch.finfo(dtype).max / 4) ** (1 / 3))
    return 0.0 if dtype.is_floating_point or dtype.is_complex else math.inf
