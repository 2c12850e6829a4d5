"""Sets of a value's elements, and where they lie in its storage."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from analyzer.reading.model import Layout, Value

Mask = NDArray[np.bool_] | None  # in the shape of its value; None stands for every element, or for "not known"
_MAX_SPAN = 1 << 26


def both(first: Mask, second: Mask) -> Mask:
    return second if first is None else first if second is None else np.asarray(first & second)


def is_empty(mask: Mask) -> bool:
    return mask is not None and not mask.any()


@lru_cache(1024)
def span(layout: Layout) -> int:
    """The bytes from the first element to the end of the last."""
    if layout.strides is None:  # a sparse tensor is all of the storage of its values
        return 1 << 62
    reach = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    return (reach + 1) * layout.itemsize if layout.numel else 0


def extent(value: Value) -> tuple[int, int]:
    """The first byte of the value in its storage, and the byte after its last."""
    start = 0 if value.layout.strides is None else value.offset * value.layout.itemsize
    return start, start + span(value.layout)


def fills_its_span(value: Value) -> bool:
    return value.layout.strides is None or span(value.layout) == value.layout.numel * value.layout.itemsize


def contains(outer: Value, inner: Value) -> bool:
    (start, stop), (inner_start, inner_stop) = extent(outer), extent(inner)
    return start <= inner_start and inner_stop <= stop


class Region:
    """The storage elements whose writer is still to be found."""

    def __init__(self, value: Value, mask: Mask) -> None:
        self._value = value
        self.is_done = False
        self._wanted = np.zeros(0, dtype=bool)
        self._is_exact = self._fits(value)
        if self._is_exact:
            view = self._view(value)
            if mask is None:
                view[...] = True
            else:
                view[np.nonzero(mask) if mask.ndim else mask] = True

    def take(self, made: Value) -> Mask:
        """The wanted elements among those written, which are then no longer wanted."""
        if self._is_exact and self._fits(made):
            view = self._view(made)
            taken = view.copy()
            view[...] = False
            self.is_done = not self._wanted.any()
            return taken
        self.is_done = fills_its_span(made) and contains(made, self._value)
        (start, stop), (wanted_start, wanted_stop) = extent(made), extent(self._value)
        return None if start < wanted_stop and wanted_start < stop else np.zeros((), dtype=bool)

    def _fits(self, value: Value) -> bool:
        layout = value.layout
        is_small = max(extent(value)[1] // max(layout.itemsize, 1), layout.numel) <= _MAX_SPAN
        return layout.strides is not None and layout.itemsize == self._value.layout.itemsize > 0 and is_small

    def _view(self, value: Value) -> NDArray[np.bool_]:
        missing = extent(value)[1] // value.layout.itemsize - len(self._wanted)
        if missing > 0:
            self._wanted = np.concatenate([self._wanted, np.zeros(missing, dtype=bool)])
        return np.ndarray(value.shape, bool, self._wanted, value.offset, value.layout.strides)
