"""Finds which ops wrote a value's elements, across views, in-place writes and steps."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Literal, NamedTuple

from analyzer.dataflow.index import data_of, dataflow
from analyzer.dataflow.regions import Mask, Region, contains, extent, fills_its_span, is_empty
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace

Unwritten = Literal["outside", "lost"]  # no recorded op wrote it, or its step was not kept
_MAX_WRITES = 100_000


class Write(NamedTuple):
    op: Op
    output: int

    @property
    def value(self) -> Value:
        return self.op.outputs[self.output]


class Writers:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def last(self, value: Value) -> Write | None:
        """The op that made the value, unless several did or none."""
        found = [write for write, _ in self.of(value, None)]
        return found[0] if len(found) == 1 and isinstance(found[0], Write) else None

    def of(self, value: Value, mask: Mask) -> Iterator[tuple[Write | Unwritten, Mask]]:
        """The writes that hold the masked elements, newest first, each with those elements in its own shape."""
        wanted: Region | None = None
        for write in self._history(value):
            if not isinstance(write, Write):
                yield write, None
                return
            made = write.value
            if wanted is None and (made.offset, made.layout) == (value.offset, value.layout):
                yield write, mask
                return
            is_first = made.version == 1 and fills_its_span(made) and contains(made, value)
            if (wanted is None and mask is None and made.layout.numel == value.layout.numel) and is_first:
                yield write, None
                return
            wanted = wanted or Region(value, mask)
            taken = wanted.take(made)
            if not is_empty(taken):
                yield write, taken
            if wanted.is_done or is_first:
                return

    def _history(self, value: Value) -> Iterator[Write | Unwritten]:
        """The writes to the value's storage that may touch it, from its version back."""
        data, written, numbers = data_of(value), 0, self._trace.step_numbers
        for row in range(bisect_left(numbers, value.step), -1, -1):
            step = self._trace.step(numbers[row])
            flow = dataflow(step)
            if len(operands := flow.writes_up_to(data - written)):
                yield _write(step, operands.item(0))  # usually the only one needed, so the rest are sifted later
                yield from (_write(step, each) for each in flow.overlapping(operands[1:], *extent(value)).tolist())
                written += len(operands)
            if written == value.version or flow.is_from_outside(data - written):
                yield "outside"
                return
            has_older = (flow.data[flow.values_in(value.storage)] < data - written).any()
            if has_older or written > _MAX_WRITES:
                break
        yield "lost"


def _write(step: Step, operand: int) -> Write:
    op = step.op(step.operand_ops.item(operand))
    return Write(op, operand - step.operand_starts.item(op.index) - len(op.inputs))
