"""How many elements of a tensor are not finite, in numbers and in words."""

from typing import NamedTuple

import torch

from recorder import stats
from recorder.internals.tensors import shape_of, unwrapped


class NotMeasuredError(Exception):
    """A tensor whose elements cannot be read must not pass for finite."""


class Counts(NamedTuple):
    nan: int = 0
    pos_inf: int = 0
    neg_inf: int = 0

    def __bool__(self) -> bool:
        return any(self)

    @property
    def kinds(self) -> int:
        """The bits of `Kind`."""
        return sum(bool(number) << bit for bit, number in enumerate(self))

    @property
    def label(self) -> str:
        """`nan`, `inf` or `nan/inf`, as in RETURNN's lines, which people search their logs for."""
        return "/".join(word for word, number in (("nan", self.nan), ("inf", self.pos_inf + self.neg_inf)) if number)

    def describe(self, tensor: torch.Tensor) -> str:
        parts = [f"{number:,} {kind}" for kind, number in zip(("nan", "+inf", "-inf"), self, strict=True) if number]
        return f"{', '.join(parts)} in {describe_layout(tensor)}"


def count(tensor: torch.Tensor) -> Counts:
    """Call inside `Unobserved`."""
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return Counts()
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if (measurement := stats.measure(unwrapped(tensor))) is None:
        raise NotMeasuredError(f"cannot read a {type(tensor).__name__} of {describe_layout(tensor)}")
    return Counts(*measurement.counts)


def describe_layout(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(shape_of(tensor))}"
