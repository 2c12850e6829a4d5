"""What counts as a mask: a -inf, or a finite stand-in for one, that hides elements on purpose."""

from collections.abc import Iterable

from recorder.tracefile.schema import Kind

SMALLEST_MASK = 1e4  # the smallest constant in common use as a stand-in for inf


def may_be_mask(kinds: int) -> bool:
    """Of a tensor with these kinds of non-finite number."""
    return kinds == Kind.NEG_INF


def adds_masks(key: str, minima: Iterable[float]) -> bool:
    """Whether an op adds two of `finfo(dtype).min` or the like. Each minimum is a share of `finfo(dtype).max`."""
    return key == "aten.add" and sum(lowest <= -0.5 for lowest in minima) == 2
