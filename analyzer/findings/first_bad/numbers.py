"""Tells a literal inf from one that left a tensor through `.item()` and came back as a Python number."""

import re
from bisect import bisect_left

import numpy as np

from analyzer.findings.first_bad.scan import INF, LARGE, NAN, kinds_of
from analyzer.model import Op
from analyzer.trace import Trace

_STEPS_SEARCHED = 16
_SPELLS_INF = re.compile(r"(?<![a-z])(inf|infinity|infty|ninf|neginf)(?![a-z])", re.IGNORECASE)
_SPELLS_NAN = re.compile(r"(?<![a-z])nan(?![a-z])", re.IGNORECASE)


def spells_out(op: Op, kind: int) -> bool:
    """Whether the op's own line, or the user's, has the word in it."""
    pattern = _SPELLS_NAN if kind == NAN else _SPELLS_INF
    return any(pattern.search(frame.code) for frame in (*op.stack[-1:], op.location) if frame)


def item_behind(trace: Trace, op: Op, kind: int, above: float | None) -> Op | None:
    """The latest `.item()` before the op that can have given it a number of this kind."""
    is_fill = "moves" in op.operator.traits and op.operator.family != "index_put"
    if kind != LARGE and (spells_out(op, kind) or (is_fill and kind != NAN)):
        return None
    able = LARGE if kind == LARGE else NAN | INF if kind == NAN else INF
    end = bisect_left(trace.step_numbers, op.step) + 1
    for number in reversed(trace.step_numbers[max(end - _STEPS_SEARCHED, 0) : end]):
        step = trace.step(number)
        operators = step.column("ops", "operator")[: op.index if number == op.step else None]
        items = [
            known
            for known in np.unique(operators).tolist()
            if trace.texts.operator(known).family in ("local_scalar_dense", "item")
        ]
        indices = np.flatnonzero(np.isin(operators, items))
        values = step.column("operands", "value")[step.operand_starts[indices]]
        suspects = indices if kind == LARGE else indices[step.value_kinds[values] != 0]
        for index in suspects[::-1].tolist():
            if kinds_of(step.op(index).inputs[0], above) & able:
                return None if _was_constant(trace, op, step.op(index)) else step.op(index)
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
            if len(earlier) and op.operator.family != "lift_fresh":
                return step.op(int(earlier[-1])).arguments == op.arguments
    return False
