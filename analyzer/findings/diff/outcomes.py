"""Pairs the marks of two runs that store their weights otherwise, or that return their results in parts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from analyzer.findings.diff.align import align_marks, last_marks, mark_moments
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.tolerance import GROSS
from analyzer.findings.diff.values import LEAST_DISTANCE
from analyzer.reading.arrays import Array
from recorder.tracefile.schema import Role

_OF_WEIGHTS = (Role.PARAMETER, Role.GRADIENT, Role.STATE, Role.BUFFER)
_SURELY_THE_SAME = 1e-4  # the gradients of two layers may well agree to a percent
_NOISE = 0.01  # a part of a gradient that is so much smaller than the whole may be nothing but rounding


class Parts(NamedTuple):
    """Marks of each run that together should hold the same elements, in whatever order."""

    marks: tuple[list[int], list[int]]
    distance: float


class Outcomes:
    """`partner[m]` is the mark of `b` to compare with the mark `m` of `a` in order, or -1."""

    def __init__(self, a: Block, b: Block) -> None:
        self._blocks = self._a, self._b = a, b
        self.partner = align_marks(a, b)
        self.parts: list[Parts] = []
        self.unmatched: list[int] = []  # gradients of `a` that nothing of `b` could be held against
        self._unpair_replaced_weights()
        self._pair_split_weights()
        self._excuse_updates_from_noise()
        self._pair_rearranged_weights()
        self._pair_results_in_pieces()
        self.stored_otherwise = any(a.mark_role[parts.marks[0][0]] != Role.RESULT for parts in self.parts)

    def _parts(self, ours: list[int], theirs: list[int]) -> Parts:
        a, b = (
            block.values.bags(block.mark_value[marks]).pooled()
            for block, marks in zip(self._blocks, (ours, theirs), strict=True)
        )
        return Parts((ours, theirs), max(float(a.distance(b)[0]), LEAST_DISTANCE))

    def _unpair_replaced_weights(self) -> None:
        """A port may keep the module that it took its weights from, and never use it."""
        a, b = self._blocks
        marks = np.flatnonzero(self.partner >= 0)
        ours, theirs = _is_idle(a)[marks], _is_idle(b)[self.partner[marks]]
        self.partner[marks[ours != theirs]] = -1

    def _pair_rearranged_weights(self) -> None:
        """A parameter that has the same numbers in another order, and with it its gradient and optimizer state."""
        a, b = self._blocks
        marks = np.flatnonzero((self.partner >= 0) & np.isin(a.mark_role, _OF_WEIGHTS))
        ours, theirs, names = a.mark_value[marks], b.mark_value[self.partner[marks]], a.mark_names[marks]
        weights = np.flatnonzero((a.mark_role[marks] == Role.PARAMETER) | (a.mark_role[marks] == Role.BUFFER))
        first = weights[np.unique(names[weights], return_index=True)[1]]
        first = first[(a.mark_role[marks[first]] == Role.PARAMETER) | (a.source[ours[first]] < 0)]
        first = first[a.values.distance(ours[first], b.values, theirs[first]) > GROSS]
        if not len(first):
            return
        first = first[a.values.bags(ours[first]).distance(b.values.bags(theirs[first])) < GROSS / 5]
        moved = {a.texts.name(name) for name in names[first].tolist()}
        measured = (a.values.row[ours] >= 0) & (b.values.row[theirs] >= 0)
        for mark in marks[measured].tolist():
            if _name(a, mark)[1] in moved:
                self.parts.append(self._parts([mark], [int(self.partner[mark])]))
                self.partner[mark] = -1

    def _pair_split_weights(self) -> None:
        paired = np.flatnonzero(self.partner >= 0)
        ours, theirs = _left_over(self._a, paired), _left_over(self._b, self.partner[paired])
        for key in (key for key in ours if key in theirs):
            taken = list(self._runs_of_equal_size(ours[key], theirs[key]))
            self.parts += taken
            rest = [
                marks[sum(len(one.marks[side]) for one in taken) :]
                for side, marks in enumerate((ours[key], theirs[key]))
            ]
            if all(rest) and self._a.mark_role[rest[0][0]] == Role.GRADIENT:
                self.unmatched.append(rest[0][0])

    def _excuse_updates_from_noise(self) -> None:
        """The gradient of a key's bias is 0 but for rounding, of which Adam makes a full step in any direction."""
        noisy = set()
        for parts in self.parts:
            for side, block in enumerate(self._blocks):
                marks = np.array(parts.marks[side])
                sizes = block.values.rms(block.mark_value[marks]) * (block.mark_role[marks] == Role.GRADIENT)
                noisy |= {(side, _name(block, mark)) for mark in marks[(sizes > 0) & (sizes < _NOISE * sizes.max())]}
        for index, parts in enumerate(self.parts):
            names = {(side, _name(self._blocks[side], mark)) for side in (0, 1) for mark in parts.marks[side]}
            if self._a.mark_role[parts.marks[0][0]] == Role.PARAMETER and names & noisy:
                self.parts[index] = parts._replace(distance=LEAST_DISTANCE)

    def _runs_of_equal_size(self, ours: list[int], theirs: list[int]) -> Iterator[Parts]:
        """Cuts both lists where their sizes add up alike; only at the end if the models are in another order."""
        totals = [
            np.cumsum(block.values.numel[block.mark_value[marks]])
            for block, marks in zip(self._blocks, (ours, theirs), strict=True)
        ]
        _, lefts, rights = np.intersect1d(totals[0], totals[1], return_indices=True)
        left_start = right_start = 0
        for left, right in zip(lefts + 1, rights + 1, strict=True):
            parts = self._parts(ours[left_start:left], theirs[right_start:right])
            if parts.distance < _SURELY_THE_SAME or (left, right) == (len(ours), len(theirs)):
                yield parts
                left_start, right_start = left, right

    def _pair_results_in_pieces(self) -> None:
        """One run returns the whole sequence in each step, and the other only what is new."""
        a = self._a
        results = np.flatnonzero((self.partner >= 0) & (a.mark_role == Role.RESULT))
        for name in np.unique(a.mark_names[results]):
            marks = results[a.mark_names[results] == name]
            sides = marks, self.partner[marks]
            sizes = [block.values.numel[block.mark_value[own]] for block, own in zip(self._blocks, sides, strict=True)]
            if (sizes[0] == sizes[1]).all():
                continue
            small = int(sizes[1].sum() < sizes[0].sum())
            bags = [block.values.bags(block.mark_value[own]) for block, own in zip(self._blocks, sides, strict=True)]
            so_far = bags[small].accumulated(np.zeros(len(marks)))
            distances = so_far.distance(bags[1 - small]).clip(min=LEAST_DISTANCE)
            for row in np.flatnonzero((sizes[0] != sizes[1]) & (so_far.numel == sizes[1 - small])).tolist():
                self.parts.append(Parts(([int(sides[0][row])], [int(sides[1][row])]), float(distances[row])))
                self.partner[marks[row]] = -1


def _name(block: Block, mark: int) -> tuple[str, str]:
    """The optimizer's state, if any, and the parameter, as in `exp_avg of fc.weight`."""
    state, _, parameter = (block.texts.name(int(block.mark_names[mark])) or "").rpartition(" of ")
    return state, parameter


def _is_idle(block: Block) -> Array:
    """For each mark, whether it is of a parameter that no op reads or writes, or of its missing gradient."""
    used = block.storage[np.append(block.reads[: block.read_starts[block.op_count]], block.writes)]
    is_parameter = block.mark_role == Role.PARAMETER
    idle = is_parameter & ~np.isin(block.storage[block.mark_value], used)
    return np.asarray(idle | (block.mark_value < 0) & np.isin(block.mark_names, block.mark_names[idle]))


def _left_over(block: Block, paired: Array) -> dict[tuple[int, str, bool], list[int]]:
    """The unpaired marks of weights that may be parts of one, which are of one moment, kind and number of axes."""
    free = last_marks(block) & np.isin(block.mark_role, _OF_WEIGHTS) & (block.values.row[block.mark_value] >= 0)
    free &= ~_is_idle(block)
    free[paired] = False
    moments, groups = mark_moments(block), defaultdict(list)
    parameters = dict.fromkeys(block.mark_names[block.mark_role == Role.PARAMETER].tolist())
    places = {block.texts.name(name): place for place, name in enumerate(parameters)}
    for mark in sorted(np.flatnonzero(free).tolist(), key=lambda mark: places.get(_name(block, mark)[1], 0)):
        state = _name(block, mark)[0]
        layout = block.values.layouts[block.values.layout[block.mark_value[mark]]]
        if layout.shape:  # not a count of steps, which each part has whole
            groups[int(moments[mark]), state, len(layout.shape) > 1].append(mark)
    return dict(groups)
