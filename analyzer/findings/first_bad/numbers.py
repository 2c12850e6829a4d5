"""Tells a literal inf from one that left a tensor, through `.item()`, `.tolist()` or `.numpy()`, and came back."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

import numpy as np

from analyzer.dataflow.index import dataflow
from analyzer.findings.first_bad.scan import INF, LARGE, NAN, kinds_of
from analyzer.reading.arrays import Array
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step, once_per_step
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import OperandFlag, ValueFlag

_STEPS_SEARCHED = 16
_VALUES_SEARCHED = 64


def is_constant(step: Step, op: Op, kind: int) -> bool:
    """Whether the op's line passes such a number in as a constant."""
    numbers = (float(number) for note in step.notes("constant", op.index) for number in note.facts["numbers"])
    return any(np.isnan(number) == (kind == NAN) for number in numbers)


def number_behind(trace: Trace, op: Op, kind: int, above: float | None) -> Value | None:
    """The tensor that can have given the op a Python number of this kind."""
    is_fill = "moves" in op.operator.traits and op.operator.key != "aten.index_put"
    if kind != LARGE and (is_constant(trace.step(op.step), op, kind) or (is_fill and kind != NAN)):
        return None
    if item := _latest_item(trace, op, kind, above):
        return None if _was_constant(trace, op, item) else item.inputs[0]
    # `.tolist()` and `.numpy()` run no op of their own, so a tensor that nothing read is their only sign.
    step = trace.step(op.step)
    # An inf is most often a constant, so only a single number is taken to explain it.
    able = (value for value in _made_before(step, op, kind) if kind == NAN or value.layout.numel == 1)
    return next((value for value in able if _is_dead_end(step, value, op)), None)


def array_behind(step: Step, lifted: Op, kind: int) -> Value | None:
    """The tensor whose elements `torch.tensor` or `from_numpy` brought back in this op."""
    array = lifted.inputs[0]
    alike = [value for value in _made_before(step, lifted, kind) if value.layout.numel == array.layout.numel]
    copies = (value for value in alike if _is_copy(value, array))
    reworked = (value for value in alike if value.shape == array.shape and _is_dead_end(step, value, lifted))
    return next(copies, None) or next(reworked, None) or _item_in_list(step, lifted, kind)


def _is_copy(value: Value, array: Value) -> bool:
    """A tensor with no finite element is like too many others to tell."""
    first, second = value.summary, array.summary
    return bool(first and second and first.fingerprint == second.fingerprint and first.min <= first.max)


def _item_in_list(step: Step, lifted: Op, kind: int) -> Value | None:
    """For a list of `.item()` results, which its length and its range have to bear out."""
    array, items = lifted.inputs[0], [step.op(index).inputs[0] for index in _items(step, lifted.index).tolist()]
    numbers = {item.summary.min for item in items if item.summary}
    ends = (array.summary.min, array.summary.max) if array.summary else ()
    if len(items) < array.layout.numel or not all(np.isnan(end) or end in numbers for end in ends):
        return None
    return next((item for item in reversed(items) if item.kinds & kind), None)


def _made_before(step: Step, op: Op, kind: int) -> Iterator[Value]:
    """The last few values of the kind that the step computed before the op, latest first."""
    producers = dataflow(step).producers
    is_earlier = (producers >= 0) & (producers < op.index)
    is_computed = step.column("values", "flags") & int(ValueFlag.OUTSIDE) == 0
    found = np.flatnonzero((step.value_kinds & kind != 0) & is_earlier & is_computed)
    values = map(step.value, islice(found[::-1].tolist(), _VALUES_SEARCHED))
    return (value for value in values if step.op(producers.item(value.index)).phase == "forward")


def _is_dead_end(step: Step, value: Value, op: Op) -> bool:
    """Whether no op before this one read the value's storage."""
    flow = dataflow(step)
    readers = flow.inputs(value.storage, OperandFlag.READ).ops
    return not ((readers > flow.producers[value.index]) & (readers < op.index)).any()


@once_per_step
def _all_items(step: Step) -> Array:
    return np.flatnonzero(step.ops_where(lambda operator: operator.facts.gives == "number"))


def _items(step: Step, stop: int | None) -> Array:
    items = _all_items(step)
    return items if stop is None else items[: items.searchsorted(stop)]


def _latest_item(trace: Trace, op: Op, kind: int, above: float | None) -> Op | None:
    able = LARGE if kind == LARGE else NAN | INF if kind == NAN else INF
    end = bisect_left(trace.step_numbers, op.step) + 1
    for number in reversed(trace.step_numbers[max(end - _STEPS_SEARCHED, 0) : end]):
        step = trace.step(number)
        indices = _items(step, op.index if number == op.step else None)
        values = step.column("operands", "value")[step.operand_starts[indices]]
        suspects = indices if kind == LARGE else indices[step.value_kinds[values] != 0]
        for index in suspects[::-1].tolist():
            if kinds_of(step.op(index).inputs[0], above) & able:
                return step.op(index)
    return None


def _was_constant(trace: Trace, op: Op, item: Op) -> bool:
    """Whether the op's call site had the same numbers before the `.item()`."""
    own = trace.step(op.step)
    stack, operator = own.column("ops", "stack")[op.index], own.column("ops", "operator")[op.index]
    for number in (item.step, item.step - 1):
        if trace.has_step(number):
            step = trace.step(number)
            is_same = (step.column("ops", "stack") == stack) & (step.column("ops", "operator") == operator)
            earlier = np.flatnonzero(is_same[: item.index if number == item.step else None])
            if len(earlier) and not op.operator.facts.lifts:
                return step.op(int(earlier[-1])).arguments == op.arguments
    return False
