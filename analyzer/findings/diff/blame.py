"""Finds the op to name when a pair's inputs differ: a view, a `detach`, or the reader of a tensor from outside."""

from itertools import zip_longest

from analyzer.dataflow.index import producer
from analyzer.findings.diff.agreement import Stretch
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.operators import Trait, traits_of
from analyzer.reading.model import Op, Value
from analyzer.reading.trace import Trace

_MOST_OPS = 400  # views and copies in a row
OpPair = tuple[Op | None, Op | None]


def passage(trace: Trace, value: Value | None) -> list[Op]:
    """The views, copies and casts that led to a value, in order."""
    ops: list[Op] = []
    while value is not None and len(ops) < _MOST_OPS:
        step = trace.step(value.step)
        op = producer(step, value)
        if op is None or not traits_of(op.operator) & (Trait.IDLE | Trait.DUPLICATES) or not op.inputs:
            break
        ops.append(op)
        value = op.inputs[0]
    return ops[::-1]


def other_views(ours: list[Op], theirs: list[Op], values: tuple[Value | None, Value | None]) -> OpPair:
    """The first views that pick or order the elements differently; failing that, the first that shape them so."""
    for passed_over in (("reshape", "alias"), ("alias",)):
        left, right = (
            [op for op in ops if not op.operator.facts.duplicates and op.operator.facts.view not in passed_over]
            for ops in (ours, theirs)
        )
        for a, b in zip_longest(left, right):
            if a is None or b is None or a.name != b.name or a.arguments != b.arguments:
                return a, b
            if _piece(a, ours, values[0]) != _piece(b, theirs, values[1]):
                return a, b
    return None, None


def last_own_view(ops: list[Op]) -> Op | None:
    """The last view that the user's own line takes; failing that, the last of a library."""
    # Those that only the op table knows for views are the last step of a `matmul` or a `reshape`.
    views = [op for op in reversed(ops) if op.operator.facts.view and not op.operator.facts.is_view]
    return min(views, key=lambda op: op.library_location is not None, default=None)


def _piece(op: Op, ops: list[Op], end: Value | None) -> int:
    """Which of a split's results was taken on the way to `end`."""
    later = ops[ops.index(op) + 1 :]
    taken = later[0].inputs[0] if later else end
    return [output.index for output in op.outputs].index(taken.index) if taken else 0


def user_detach(block: Block, reader: Op, value: Value | None) -> Op | None:
    """The last `detach` of a value before an op read it."""
    ops = block.consumers(value)
    return next((op for op in reversed(ops) if op.operator.key == "aten.detach" and op.index < reader.index), None)


def other_given(ours: Stretch, theirs: Stretch) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Values from outside, with their readers, that have the same name in both stretches and other numbers."""
    a, b = ours.block, theirs.block
    named = {_label(b, value): (value, op) for value, op in reversed(list(theirs.given()))}
    for value, op in ours.given():
        label = _label(a, value)
        if not (label[0] and label in named) or a.values.fingerprint(value) == b.values.fingerprint(named[label][0]):
            continue
        if not (a.values.eps[value] and ours.has_in_another_order(value, b, named[label][0])):
            return (value, op), named[label]
    return None


def _label(block: Block, index: int) -> tuple[str | None, str, int]:
    value = block.value(index)
    return (value.name, value.dtype, value.layout.numel) if value else (None, "", 0)
