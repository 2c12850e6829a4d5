"""Finds the values that hold memory which nothing has written yet, as a buffer from `empty` does while it is filled."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analyzer.dataflow.regions import extent
from analyzer.reading.arrays import Array, look_up, mapped, spread
from analyzer.reading.model import Op, Value
from analyzer.reading.rows import Rows
from recorder.tracefile.schema import OperandFlag, ValueFlag

# A trace does not say when a storage is freed, so beyond these the oldest are forgotten, and count as written.
_MAX_ELEMENTS = 1 << 27
_MAX_STORAGES = 1024
_Mask = NDArray[np.bool_]


@dataclass
class _Holes:
    """The unwritten elements of one storage."""

    mask: _Mask
    itemsize: int
    version: int  # of the last write that was seen
    count: int = 0
    scattered: int = 0  # how many were written by index, at places that the trace does not tell

    def under(self, value: Value) -> _Mask | None:
        layout = value.layout
        if layout.strides is None or layout.itemsize != self.itemsize or not layout.numel:
            return None
        if extent(value)[1] > len(self.mask) * self.itemsize:
            return None
        return np.ndarray(value.shape, bool, self.mask, value.offset, layout.strides)


class Unwritten:
    """Give it a trace's steps in order, since a buffer may be filled over many."""

    def __init__(self) -> None:
        self._holes: dict[int, _Holes] = {}

    def among(self, rows: Rows) -> _Mask:
        """For each value, whether some of its elements were never written."""
        found: _Mask = rows.column("values", "flags") & int(ValueFlag.UNWRITTEN) != 0
        if not (self._holes or found.any()):
            return found
        operands = _Operands(rows)
        followed = np.append(operands.filled_piecemeal(found), list(self._holes)).astype(operands.storage.dtype)
        if len(followed):
            self._follow(rows, operands, set(followed.tolist()), found)
        return found

    def _follow(self, rows: Rows, operands: "_Operands", followed: set[int], found: _Mask) -> None:
        op_starts, value_starts, op_steps = rows.starts("ops"), rows.starts("values"), rows.steps("ops")
        seen, done = np.zeros(len(found), bool), -1
        for index, storage in zip(operands.op.tolist(), operands.storage.tolist(), strict=True):
            if storage not in followed or index == done:
                continue
            done, place = index, op_steps[index]
            op = rows.trace.step(rows.numbers[place]).op(int(index - op_starts[place]))
            for value, has_holes in self._apply(op):
                found[value_starts[place] + value.index] = has_holes
                seen[value_starts[place] + value.index] = True
                if has_holes:
                    followed.add(value.storage)
        # A buffer that no op touched in these steps may still be marked.
        for index in np.flatnonzero(~seen & np.isin(rows.column("values", "storage"), list(self._holes))).tolist():
            place = np.searchsorted(value_starts, index, "right") - 1
            value = rows.trace.step(rows.numbers[place]).value(int(index - value_starts[place]))
            found[index] |= self._holes_in(value) is not None

    def _apply(self, op: Op) -> list[tuple[Value, bool]]:
        """Each of its operands, with whether it holds unwritten memory."""
        before = [self._holes_in(value) for value in op.inputs]
        # NumPy or an extension may have filled a whole fresh tensor unseen, so what is computed from one counts.
        passed_on = [
            mask.copy()
            for mask, value, flags in zip(before, op.inputs, op.input_flags, strict=True)
            if mask is not None
            and OperandFlag.READ in flags
            and (op.operator.facts.copies or ValueFlag.UNWRITTEN not in value.flags)
        ]
        for value, flags in zip(op.outputs, op.output_flags, strict=True):
            if OperandFlag.WRITTEN in flags:
                self._write(op, value, passed_on)
        after = [self._holes_in(value) for value in op.outputs]
        return [(value, mask is not None) for value, mask in zip(op.inputs + op.outputs, before + after, strict=True)]

    def _holes_in(self, value: Value) -> _Mask | None:
        holes = self._holes.get(value.storage)
        if holes is None:
            return None
        if value.version > holes.version:  # written from outside torch, or in a step that was not kept
            del self._holes[value.storage]
            return None
        mask = holes.under(value)
        return mask if mask is not None and mask.any() else None

    def _write(self, op: Op, value: Value, passed_on: list[_Mask]) -> None:
        facts, holes = op.operator.facts, self._holes.get(value.storage)
        if holes:
            holes.version = value.version
        if ValueFlag.UNWRITTEN in value.flags:
            self._set(value, True)
        elif facts.scatters and holes and op.inputs[0].storage == value.storage:
            holes.scattered += op.inputs[-1].layout.numel
            if holes.scattered >= holes.count:
                del self._holes[value.storage]
        elif passed_on and ("pointwise" in op.operator.traits or facts.copies) and not facts.moves:
            alike = [np.broadcast_to(mask, value.shape) for mask in passed_on if _broadcasts(mask.shape, value.shape)]
            self._set(value, np.logical_or.reduce(alike))
        elif holes:
            self._set(value, False)

    def _set(self, value: Value, unwritten: _Mask | bool) -> None:
        itemsize = value.layout.itemsize
        size = extent(value)[1] // max(itemsize, 1)
        if value.storage not in self._holes and size <= _MAX_ELEMENTS:
            self._make_room(size)
            self._holes[value.storage] = _Holes(np.zeros(size, bool), itemsize, value.version)
        holes = self._holes.get(value.storage)
        if holes is None or not value.layout.numel:
            return
        if (mask := holes.under(value)) is not None:
            holes.count -= int(np.count_nonzero(mask))
            mask[...] = unwritten
            holes.count += int(np.count_nonzero(mask))
        if mask is None or holes.count <= 0:
            del self._holes[value.storage]

    def _make_room(self, size: int) -> None:
        held = size + sum(len(holes.mask) for holes in self._holes.values())
        while held > _MAX_ELEMENTS or len(self._holes) >= _MAX_STORAGES:
            held -= len(self._holes.pop(next(iter(self._holes))).mask)


class _Operands:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.op = spread(rows.column("ops", "inputs") + rows.column("ops", "outputs"))[0]
        self._value = rows.column("operands", "value") + rows.starts("values")[rows.steps("ops")][self.op]
        self.storage = rows.column("values", "storage")[self._value]

    def filled_piecemeal(self, allocated: _Mask) -> Array:
        """The allocated storages, but for the many that one op fills whole without reading them."""
        rows, flags = self._rows, self._rows.column("operands", "flags")
        numel = mapped(rows.column("values", "layout"), lambda one: rows.trace.texts.layout(one).numel)[self._value]
        is_fresh, is_written = allocated[self._value], flags & int(OperandFlag.WRITTEN) != 0
        uses = np.flatnonzero(is_fresh & (flags != 0) & (flags != int(OperandFlag.REQUIRES_GRAD)))
        storages, first = np.unique(self.storage[uses], return_index=True)
        size = numel[uses[look_up(storages, first, self.storage[uses])]]
        is_partial = (flags[uses] & int(OperandFlag.READ) != 0) | is_written[uses] & (numel[uses] < size)
        is_unused = np.bincount(np.searchsorted(storages, self.storage[uses]), minlength=len(storages)) == 1
        is_kept = np.isin(storages, self.storage[uses[is_partial]]) | is_unused
        return np.asarray(storages[is_kept & (numel[uses[first]] > 0)])


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(one in (1, other) for one, other in zip(shape[::-1], to[::-1], strict=False))
