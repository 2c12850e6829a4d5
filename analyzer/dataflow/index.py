"""The index of one step. Ops, values and operands are given by their rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from analyzer.dataflow.regions import span
from analyzer.reading.arrays import Array, Groups, look_up, mapped
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step, once_per_step
from recorder.tracefile.schema import NO_ROW, OperandFlag, ValueFlag

Data = int  # one version of one storage, which all its views share, packed into a number
_VERSION_BITS = 32


def data_of(value: Value) -> Data:
    return value.storage << _VERSION_BITS | value.version


def storage_of(data: Data) -> int:
    return data >> _VERSION_BITS


class Uses(NamedTuple):
    """Operands that view one storage, in the order in which they ran."""

    ops: Array
    values: Array
    data: Array
    flags: Array


class Dataflow:
    """Get one from `dataflow`."""

    def __init__(self, step: Step) -> None:
        self._storages, versions, self._flags, self._layouts, self._offsets = (
            step.column("values", name) for name in ("storage", "version", "flags", "layout", "offset")
        )
        self.data: Array = self._storages << _VERSION_BITS | versions  # for each value
        self._values, self._operand_flags = step.column("operands", "value"), step.column("operands", "flags")
        self._ops, self._is_output, self._texts = step.operand_ops, step.operand_is_output, step.texts

    @cached_property
    def producers(self) -> Array:
        """For each value, the op that made it (views included), or NO_ROW if an op read it first."""
        first_row = np.full(len(self.data), len(self._values), dtype=np.int64)
        np.minimum.at(first_row, self._values, np.arange(len(self._values)))
        return np.asarray(np.append(np.where(self._is_output, self._ops, NO_ROW), NO_ROW)[first_row], np.int32)

    @cached_property
    def writers(self) -> Array:
        """For each value, the op that wrote its data through any view, or NO_ROW."""
        written, rows, _ = self._writes
        return look_up(written, self._ops[rows], self.data)

    def values_in(self, storage: int) -> Array:
        return self._values_by_storage[storage]

    def inputs(self, storage: int, flags: OperandFlag | None = None) -> Uses:
        """Where ops take the storage; with `flags`, only where the operand has one of them."""
        rows = self._operands_by_storage[storage]
        return self._uses(rows[~self._is_output[rows]], flags)

    def outputs(self, storage: int, flags: OperandFlag | None = None) -> Uses:
        rows = self._operands_by_storage[storage]
        return self._uses(rows[self._is_output[rows]], flags)

    def consumers(self, value: Value) -> list[int]:
        """The ops that take this very view and version."""
        uses = self.inputs(value.storage)
        return sorted(set(uses.ops[uses.values == value.index].tolist()))

    def writer(self, data: Data) -> int:
        rows = self.writes_up_to(data)
        return int(self._ops[rows[0]]) if len(rows) else NO_ROW

    def writes_up_to(self, data: Data) -> Array:
        """The operands that wrote this version and those before it, newest first, until one was not written here."""
        written, rows, run_starts = self._writes
        at = written.searchsorted(data)
        return rows[run_starts[at] : at + 1][::-1] if at < len(written) and written[at] == data else rows[:0]

    def overlapping(self, operands: Array, start: int, stop: int) -> Array:
        """Those of the operands that reach into these bytes of their storage."""
        starts, stops = (bounds[self._values[operands]] for bounds in self._extents)
        return np.asarray(operands[(starts < stop) & (start < stops)])

    def is_from_outside(self, data: Data) -> bool:
        values = self.values_in(storage_of(data))
        return bool((self._flags[values[self.data[values] == data]] & int(ValueFlag.OUTSIDE)).any())

    def _uses(self, rows: Array, flags: OperandFlag | None) -> Uses:
        rows = rows if flags is None else rows[self._operand_flags[rows] & int(flags) != 0]
        return Uses(self._ops[rows], self._values[rows], self.data[self._values[rows]], self._operand_flags[rows])

    @cached_property
    def _values_by_storage(self) -> Groups:
        return Groups(self._storages)

    @cached_property
    def _operands_by_storage(self) -> Groups:
        return Groups(self._storages[self._values])

    @cached_property
    def _writes(self) -> tuple[Array, Array, Array]:
        """The written data in order, the last operand to write each, and where its run of versions starts."""
        rows = np.flatnonzero(self._is_output & (self._operand_flags & int(OperandFlag.WRITTEN) != 0))[::-1]
        written, last = np.unique(self.data[self._values[rows]], return_index=True)
        runs = written - np.arange(len(written))  # the same for consecutive versions
        return written, rows[last], runs.searchsorted(runs)

    @cached_property
    def _extents(self) -> tuple[Array, Array]:
        starts = self._offsets * mapped(self._layouts, lambda layout: self._texts.layout(layout).itemsize)
        starts[mapped(self._layouts, lambda layout: self._texts.layout(layout).strides is None, bool)] = 0
        return starts, starts + mapped(self._layouts, lambda layout: span(self._texts.layout(layout)))


dataflow = once_per_step(Dataflow)


def producer(step: Step, value: Value) -> Op | None:
    index = dataflow(step).producers.item(value.index)
    return None if index == NO_ROW else step.op(index)
