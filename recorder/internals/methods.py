"""Quick ops that the C twin runs through their tensor method, whose argument parser costs less than `torch.ops`'s."""

from collections.abc import Callable
from typing import Any

import torch

# Given an op's own arguments, each method dispatches that very overload, as test_native_twin.py checks.
SAME_AS_METHOD = frozenset(
    f"aten.{name}"
    for name in (
        *("add.Tensor", "add_.Tensor", "sub.Tensor", "mul.Tensor", "mul_.Tensor", "div.Tensor", "div_.Tensor"),
        *("addcdiv_.default", "addcmul_.default", "lerp_.Scalar", "sqrt.default", "relu.default", "tanh.default"),
        *("addmm.default", "bmm.default", "mm.default"),
        *("detach.default", "t.default", "transpose.int", "unsqueeze.default", "view.default"),
    )
)


def method_of(name: str) -> Callable[..., Any] | None:
    """It serves only where the op's first argument is a tensor, and not a number that stands for one."""
    return getattr(torch._C.TensorBase, name.split(".")[1]) if name in SAME_AS_METHOD else None
