"""Finds which ops wrote a value's elements, across views, in-place writes and steps."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from analyzer.findings.first_bad.masks import Mask, is_empty
from analyzer.reading.model import Op, Value
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import OperandFlag, ValueFlag

Unwritten = Literal["outside", "lost"]  # no recorded op wrote it, or its step was not kept
_MAX_SPAN = 1 << 26
_MAX_WRITES = 100_000


@dataclass(frozen=True)
class Write:
    op: Op
    output: int

    @property
    def value(self) -> Value:
        return self.op.outputs[self.output]


class Writers:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._writes_of_step = lru_cache(16)(self._index_step)

    def last(self, value: Value) -> Write | None:
        """The op that made the value, unless several did or none."""
        found = [write for write, _ in self.of(value, None)]
        return found[0] if len(found) == 1 and isinstance(found[0], Write) else None

    def of(self, value: Value, mask: Mask) -> Iterator[tuple[Write | Unwritten, Mask]]:
        """The writes that hold the masked elements, newest first, each with those elements in its own shape."""
        wanted: _Region | None = None
        for write in self._history(value):
            if not isinstance(write, Write):
                yield write, None
                return
            made = write.value
            if wanted is None and (made.offset, made.layout) == (value.offset, value.layout):
                yield write, mask
                return
            is_first = made.version == 1 and _fills_its_span(made) and _contains(made, value)
            if (wanted is None and mask is None and made.layout.numel == value.layout.numel) and is_first:
                yield write, None
                return
            wanted = wanted or _Region(value, mask)
            taken = wanted.take(made)
            if not is_empty(taken):
                yield write, taken
            if wanted.is_done or is_first:
                return

    def _history(self, value: Value) -> Iterator[Write | Unwritten]:
        """Every write to the value's storage, from its version back."""
        version, numbers = value.version, self._trace.step_numbers
        for row in range(bisect_left(numbers, value.step), -1, -1):
            writes, outside, oldest = self._versions(numbers[row], value.storage)
            while version in writes:
                op_index, output = writes[version]
                yield Write(self._trace.step(numbers[row]).op(op_index), output)
                version -= 1
            if version == 0 or version in outside:
                yield "outside"
                return
            if oldest < version or value.version - version > _MAX_WRITES:
                break
        yield "lost"

    def _versions(self, number: int, storage: int) -> tuple[dict[int, tuple[int, int]], set[int], float]:
        """Of one storage in one step: the op and output that wrote each version, those from outside, and the oldest."""
        step = self._trace.step(number)
        order, storages, writer_rows = self._writes_of_step(number)
        values = order[slice(*storages.searchsorted([storage, storage + 1]))]
        versions, rows = step.column("values", "version")[values], writer_rows[values]
        outside = versions[step.column("values", "flags")[values] & int(ValueFlag.OUTSIDE) != 0]
        ops = step.operand_ops[rows[rows >= 0]]
        outputs = rows[rows >= 0] - step.operand_starts[ops] - step.column("ops", "inputs")[ops]
        writes = dict(zip(versions[rows >= 0].tolist(), zip(ops.tolist(), outputs.tolist(), strict=True), strict=True))
        return writes, set(outside.tolist()), versions.min() if len(versions) else np.inf

    def _index_step(self, number: int) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
        step = self._trace.step(number)
        order = np.argsort(step.column("values", "storage"), kind="stable")
        rows = np.flatnonzero(
            step.operand_is_output & (step.column("operands", "flags") & int(OperandFlag.WRITTEN) != 0)
        )
        writer_rows = np.full(step.rows("values"), -1, dtype=np.int64)
        writer_rows[step.column("operands", "value")[rows]] = rows
        return order, step.column("values", "storage")[order], writer_rows


def _extent(value: Value) -> tuple[int, int]:
    """The first byte of the value in its storage, and the byte after its last."""
    layout = value.layout
    if layout.strides is None:  # a sparse tensor is all of the storage of its values
        return 0, 1 << 62
    reach = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    return value.offset * layout.itemsize, (value.offset + (reach + 1 if layout.numel else 0)) * layout.itemsize


def _fills_its_span(value: Value) -> bool:
    start, stop = _extent(value)
    return value.layout.strides is None or stop - start == value.layout.numel * value.layout.itemsize


def _contains(outer: Value, inner: Value) -> bool:
    return _extent(outer)[0] <= _extent(inner)[0] and _extent(inner)[1] <= _extent(outer)[1]


class _Region:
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
        self.is_done = _fills_its_span(made) and _contains(made, self._value)
        (start, stop), (wanted_start, wanted_stop) = _extent(made), _extent(self._value)
        return None if start < wanted_stop and wanted_start < stop else np.zeros((), dtype=bool)

    def _fits(self, value: Value) -> bool:
        layout = value.layout
        is_small = max(_extent(value)[1] // max(layout.itemsize, 1), layout.numel) <= _MAX_SPAN
        return layout.strides is not None and layout.itemsize == self._value.layout.itemsize > 0 and is_small

    def _view(self, value: Value) -> NDArray[np.bool_]:
        missing = _extent(value)[1] // value.layout.itemsize - len(self._wanted)
        if missing > 0:
            self._wanted = np.append(self._wanted, np.zeros(missing, dtype=bool))
        return np.ndarray(value.shape, bool, self._wanted, value.offset, value.layout.strides)
