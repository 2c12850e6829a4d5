"""Finds the op to name when a pair's inputs differ: a view, or an op that only one run has."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from analyzer.dataflow.index import producer
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.operators import Trait, traits_of
from analyzer.findings.diff.pairing import Pairing
from analyzer.reading.model import Op, Value
from analyzer.reading.trace import Trace

_MOST_OPS = 400  # of a rewritten stretch, nearest to its end first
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


def _piece(op: Op, ops: list[Op], end: Value | None) -> int:
    """Which of a split's results was taken on the way to `end`."""
    later = ops[ops.index(op) + 1 :]
    taken = later[0].inputs[0] if later else end
    return [output.index for output in op.outputs].index(taken.index) if taken else 0


def user_detach(block: Block, reader: Op, value: Value | None) -> Op | None:
    """The last `detach` of a value before an op read it."""
    ops = block.consumers(value)
    return next((op for op in reversed(ops) if op.operator.key == "aten.detach" and op.index < reader.index), None)


class Stretch:
    """The unpaired ops of one run that a value comes from, within the step and phase of the last of them."""

    def __init__(self, pairing: Pairing, side: int, value: int) -> None:
        self.block: Block = pairing.blocks[side]
        self._unpaired = np.append(pairing.unpaired[side], False)
        self._value = value
        self.ops = self.before(set())

    def before(self, matched: set[int]) -> list[int]:
        """Its ops in order, without those that lead only to an op in `matched`."""
        block = self.block
        last = int(block.writer[block.source[self._value]])
        found, waiting = set[int](), [last]
        while waiting and len(found) < _MOST_OPS:
            op = waiting.pop(0)
            if op in found or op in matched or not self._unpaired[op]:
                continue
            if (block.op_step[op], block.phase[op]) == (block.op_step[last], block.phase[last]):
                found.add(op)
                waiting += block.writer[block.source[block.reads_of(op)]].tolist()
        return sorted(found)

    def given(self) -> Iterator[tuple[int, int]]:
        """The values from outside that it reads, each with its reader."""
        for op in self.ops:
            for value in self.block.reads_of(op):
                if self.block.source[value] < 0 and self.block.is_outside(value):
                    yield int(self.block.root[value]), op

    def first_change(self, matched: set[int]) -> int | None:
        """Its first op that makes something new, after those whose results the other run has too."""
        ops = self.before(matched)
        return next((op for op in ops if not self._changes_nothing(op)), ops[0] if ops else None)

    def _changes_nothing(self, op: int) -> bool:
        values, reads = self.block.values, np.array(self.block.reads_of(op), int)
        made = np.full(len(reads), self.block.first_write(np.array([op]))[0])
        return not values.unequal(reads, values, made).all()


def first_unlike(ours: Stretch, theirs: Stretch, allowed: float) -> tuple[int | None, int | None]:
    """Where two stretches part. A harmless rewrite just before the fault is passed over, since its result agrees."""
    left, right = (ops.ravel() for ops in np.meshgrid(np.array(ours.ops, int), np.array(theirs.ops, int)))
    a, b = ours.block, theirs.block
    agree = a.values.distance(a.first_write(left), b.values, b.first_write(right)) <= allowed
    agree &= a.values.frame[a.first_write(left)] == b.values.frame[b.first_write(right)]
    found = ours.first_change(set(left[agree].tolist())), theirs.first_change(set(right[agree].tolist()))
    return found if found != (None, None) else (ours.first_change(set()), theirs.first_change(set()))


def other_given(ours: Stretch, theirs: Stretch) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Values from outside, with their readers, that have the same name in both stretches and other bits."""
    a, b = ours.block, theirs.block
    named = {_label(b, value): (value, op) for value, op in reversed(list(theirs.given()))}
    for value, op in ours.given():
        label = _label(a, value)
        if label[0] and label in named and a.values.fingerprint(value) != b.values.fingerprint(named[label][0]):
            return (value, op), named[label]
    return None


def _label(block: Block, index: int) -> tuple[str | None, str, int]:
    value = block.value(index)
    return (value.name, value.dtype, value.layout.numel) if value else (None, "", 0)
