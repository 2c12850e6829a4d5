"""A tensor's dtype, device, shape and strides, with everything that follows from them."""

import math
from typing import Any

import torch

from recorder import stats
from recorder.capture.private import Unobserved
from recorder.capture.rows import Strings, to_json

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Layout:
    __slots__ = (
        "dtype",
        "is_dense",
        "is_inexact",
        "is_plain",
        "itemsize",
        "long_dims",
        "numel",
        "plan",
        "safe_peak",
        "span",
        "string_id",
    )

    def __init__(self, tensor: torch.Tensor, kind: str, strings: Strings) -> None:
        self.is_dense = kind == "dense"
        self.dtype = dtype = tensor.dtype
        self.itemsize = dtype.itemsize
        shape = shape_of(tensor)
        strides = tensor.stride() if self.is_dense else None
        self.numel = math.prod(shape)
        self.long_dims = sum(size > 1 for size in shape)
        self.is_inexact = dtype.is_floating_point or dtype.is_complex
        # How many elements of storage lie between its first and its last.
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides or (), strict=False))
        self.span = reach + 1 if self.numel else 0
        lazy_bits = {name: True for name, bit in (("conj", tensor.is_conj()), ("neg", tensor.is_neg())) if bit}
        self.is_plain = self.is_dense and not (dtype.is_complex or lazy_bits)
        self.plan = stats.plan_for(dtype, shape, tensor.stride()) if self.is_plain and tensor.is_cpu else None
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


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """A nested tensor has no one shape, so it is given its element count."""
    return (int(tensor.numel()),) if tensor.is_nested else tuple(map(int, tensor.shape))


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
