"""Walks back from values that differ to where the runs last agreed, and picks the first op after that in each."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from analyzer.findings.diff.block import Block
from analyzer.findings.diff.counterparts import Match
from analyzer.findings.diff.judge import Judge
from analyzer.findings.diff.tolerance import GROSS

_MOST_OPS = 50_000  # that are walked in each run
_MOST_LISTED = 100


class Stretch:
    """The ops of one run between its last values that agree and the `ends`, in the step and phase of each end."""

    def __init__(self, judge: Judge, side: int, ends: Sequence[int], limit: float, any_order: bool) -> None:
        self.block = block = judge.pairing.blocks[side]
        self._matches: dict[int, int] = {}
        self._is_cleared = judge.cleared(side)
        self._counterparts, self._side, self._limit = judge.pairing.counterparts, side, limit
        walked = self.before(ends)
        values = np.array([*ends, *(value for op in walked for value in block.reads_of(op))], int)
        values = np.unique(np.concatenate([values, block.source[values]]))
        matches = self._counterparts.matches(side, values, limit)
        matches = np.where(any_order & (matches == Match.REFUTED), Match.AS_BAG, matches)
        self._matches = dict(zip(values.tolist(), matches.tolist(), strict=True))
        self._doubt_norms(walked)
        self.ops = self.before(ends)
        self.is_whole = len(self.ops) < _MOST_OPS and not (len(walked) >= _MOST_OPS and walked[0] in self.ops)

    def _doubt_norms(self, ops: list[int]) -> None:
        """Their results add up whatever they hold, so they agree in parts only if their inputs do."""
        block = self.block
        made = block.first_write(np.array(ops, int))
        for row in np.flatnonzero(block.values.bags(made).is_normalised).tolist():
            is_doubtful = self._matches.get(int(made[row])) == Match.IN_PARTS
            if is_doubtful and block.follows_data[self.differing_reads(ops[row])].any():
                self._matches[int(made[row])] = Match.REFUTED

    def agrees(self, value: int) -> bool:
        source = int(self.block.source[value])
        own, whole = (self._matches.get(one, Match.NONE) for one in (value, source))
        is_refuted = own < Match.IN_ORDER and whole == Match.REFUTED
        return (max(own, whole) > Match.NONE and not is_refuted) or bool(self._is_cleared[source])

    def before(self, ends: Iterable[int]) -> list[int]:
        """The ops that lead to these values from ones that agree, in order."""
        block, found = self.block, set[int]()
        waiting = deque((value, -1) for value in ends)
        while waiting and len(found) < _MOST_OPS:
            value, reader = waiting.popleft()
            op = int(block.writer[block.source[value]])
            if op < 0 or op in found or self.agrees(value):
                continue
            if reader < 0 or (block.op_step[op], block.phase[op]) == (block.op_step[reader], block.phase[reader]):
                found.add(op)
                waiting += ((read, op) for read in block.reads_of(op))
        return sorted(found)

    def first_of(self, ops: Sequence[int]) -> int | None:
        """The first that reads an activation which agrees, if any: masks and weights are often made in other ways."""
        return next(filter(self.reads_shared_activation, ops), next(iter(ops), None))

    def first_on_data(self) -> int | None:
        return next((op for op in self.ops if self.block.follows_data[self.block.reads_of(op)].any()), None)

    def reads_shared_activation(self, op: int) -> bool:
        return any(map(self._is_shared_activation, self.block.reads_of(op)))

    def _is_shared_activation(self, value: int) -> bool:
        block = self.block
        return self.agrees(value) and bool(block.values.eps[value] > 0 and block.follows_data[block.root[value]])

    def given(self) -> Iterator[tuple[int, int]]:
        """The values from outside that it reads, each with its reader."""
        for op in self.ops:
            for value in self.block.reads_of(op):
                if self.block.source[value] < 0 and self.block.is_outside(value):
                    yield int(self.block.root[value]), op

    def unchecked(self, first: int | None) -> list[int]:
        """From the op named on. The other run has no values to tell which of them is at fault."""
        return [] if first is None else [op for op in self.ops if op >= first][:_MOST_LISTED]

    def has_in_another_order(self, value: int, other: Block, theirs: int) -> bool:
        ours, wanted = np.array([value]), np.array([theirs])
        is_far = self.block.values.distance(ours, other.values, wanted)[0] > GROSS
        return bool(is_far and self.block.values.bags(ours).distance(other.values.bags(wanted))[0] <= self._limit)

    def kind(self, op: int) -> tuple[str, int]:
        return self.block.texts.operator(int(self.block.operator[op])).family, len(self.block.reads_of(op))

    def size(self, op: int) -> int:
        return int(self.block.values.numel[self.block.first_write(np.array([op]))[0]])

    def sizes_with_parts(self, op: int) -> set[int]:
        """The size of its result, and of each whole that it may be a part of."""
        return {self.size(op), *self._counterparts.pool_sizes(self._side, self.block.writes_of(op)[:1])}

    def makers_like(self, op: int, other: "Stretch", ops: list[int]) -> list[int]:
        """The op that made an input of `op`, if it is of the kind that ends `ops` in the other run."""
        makers = self.block.writer[self.block.source[self.block.reads_of(op)]].tolist()
        return [maker for maker in makers if ops and maker >= 0 and self.kind(maker) == other.kind(ops[-1])][:1]

    def differing_reads(self, op: int) -> list[int]:
        return [value for value in self.block.reads_of(op) if not self.agrees(value)]


Firsts = tuple[int | None, int | None]


def first_after_agreement(ours: Stretch, theirs: Stretch) -> Firsts | None:
    """None if nothing can be said: the runs work on tensors of other sizes, and the trace lacks some of the parts."""
    if not (ours.is_whole and theirs.is_whole):
        return None
    entries = ours.first_on_data(), theirs.first_on_data()
    if not (_are_comparable(ours, theirs, entries) or run_the_same_ops(ours, theirs)):
        return None
    a, b = ours.first_of(ours.ops), theirs.first_of(theirs.ops)
    while a is not None and b is not None and ours.kind(a) == theirs.kind(b):
        # Both runs do the same here, so the difference came in with an operand.
        left, right = ours.before(ours.differing_reads(a)), theirs.before(theirs.differing_reads(b))
        if ours.size(a) != theirs.size(b):
            left, right = left or ours.makers_like(a, theirs, right), right or theirs.makers_like(b, ours, left)
        makers = max(left, default=None), max(right, default=None)
        if not (left or right) or not _are_comparable(ours, theirs, makers):
            break
        if left and right and ours.size(left[-1]) != theirs.size(right[-1]):
            left, right = _common_ending(ours, theirs, left, right)
        a, b = ours.first_of(left), theirs.first_of(right)
    return a, b


def _common_ending(ours: Stretch, theirs: Stretch, left: list[int], right: list[int]) -> tuple[list[int], list[int]]:
    """A small part, such as one position, may agree by chance, which cuts the same code shorter in one run."""
    count = min(len(left), len(right))
    is_same_code = list(map(ours.kind, left[-count:])) == list(map(theirs.kind, right[-count:]))
    return (left[-count:], right[-count:]) if is_same_code else (left, right)


def run_the_same_ops(ours: Stretch, theirs: Stretch) -> bool:
    return list(map(ours.kind, ours.ops)) == list(map(theirs.kind, theirs.ops))


def _are_comparable(ours: Stretch, theirs: Stretch, ops: Firsts) -> bool:
    """Whether these ops start from agreement, or else could have been found to agree."""
    a, b = ops
    if a is None or b is None or ours.reads_shared_activation(a) or theirs.reads_shared_activation(b):
        return True
    return bool(ours.sizes_with_parts(a) & theirs.sizes_with_parts(b))
