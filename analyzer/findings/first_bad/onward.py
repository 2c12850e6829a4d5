"""Follows a bad value forwards through its step, to see what it was for and what absorbed it."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from analyzer.dataflow.index import data_of, dataflow
from analyzer.findings.first_bad.masks import read_places
from analyzer.findings.first_bad.scan import LARGE, NAN, NEG_INF, kinds_of
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import OperandFlag

_MAX_OPS = 200


def _readers(step: Step, value: Value, after: int, above: float | None) -> Iterator[Op]:
    """The ops from `after` on that read bad elements of the value's storage."""
    reads = dataflow(step).inputs(value.storage, OperandFlag.READ)
    for row in np.flatnonzero((reads.data >= data_of(value)) & (reads.ops >= after))[:_MAX_OPS].tolist():
        if kinds_of(step.value(reads.values.item(row)), above):
            yield step.op(reads.ops.item(row))


def serves_as_mask(trace: Trace, op: Op, value: Value, above: float | None, *, exp_counts: bool) -> bool:
    """Whether its -inf is read by a softmax or logsumexp, or is added or filled into what a max reads.

    With `exp_counts`, the `exp` of a hand-written softmax is as good as a max.
    """
    reached = [(value, False)]
    numbers = filter(trace.has_step, (op.step, op.step + 1))  # a mask may be stored for the next step
    return any(_reaches_softmax(trace.step(number), reached, above, exp_counts) for number in numbers)


def _reaches_softmax(step: Step, reached: list[tuple[Value, bool]], above: float | None, exp_counts: bool) -> bool:
    """Extends `reached`: the values that hold the -inf, each with whether it was added or filled in."""
    pending, seen = deque((value, 0, was_added) for value, was_added in reached), set[int]()
    while pending and len(seen) < _MAX_OPS:
        current, after, was_added = pending.popleft()
        for op in _readers(step, current, after, above):
            facts = op.operator.facts
            selects = facts.mask == "skips" or (exp_counts and op.operator.key == "aten.exp")
            if facts.softmax or facts.in_log_space or facts.attends or (was_added and selects):
                return True
            is_factor = facts.has_addend and op.inputs[0].storage != current.storage
            passes_on = facts.moves or facts.copies or facts.mask in ("applies", "scales")
            if op.index not in seen and passes_on and not is_factor:
                seen.add(op.index)
                adds = was_added or (len(read_places(op)) > 1 and facts.mask == "applies")
                carried = [made for made in op.outputs if kinds_of(made, above) & (NEG_INF | LARGE)]
                reached += [(made, adds) for made in carried]
                pending += [(made, op.index + 1, adds) for made in carried]
    return False


def absorber(step: Step, value: Value, after: int, above: float | None) -> Op | None:
    """The first op that read the bad value, or what came of it, and gave only good numbers."""
    in_backward = step.op(max(after - 1, 0)).phase == "backward"
    pending, seen, found = [(value, after)], set[int](), list[Op]()
    while pending and len(seen) < _MAX_OPS and not found:
        current, start = pending.pop(0)
        for op in _readers(step, current, start, above):
            if op.phase == "backward" and not in_backward:
                continue
            facts = op.operator.facts
            weighs = (facts.softmax and not facts.in_log_space) or facts.attends
            is_weighed_out = weighs and bool(kinds_of(current, above) & NEG_INF) and not kinds_of(value, above) & NAN
            carried = [] if is_weighed_out else [made for made in op.outputs if kinds_of(made, above)]
            is_test = all(made.dtype == "bool" for made in op.outputs)  # such as `isnan`, or `.item()`
            if not carried and not is_test:
                found.append(op)
            elif op.index not in seen:
                seen.add(op.index)
                pending += [(made, op.index + 1) for made in carried]
    return found[0] if found else None
