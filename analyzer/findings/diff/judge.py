"""Follows each doubtful pair downstream, to tell a real difference from the inside of a rewrite.

`(x * 2) * 3` and `(x * 3) * 2` differ after their first op and agree after the second. So a difference is only a
suspect at first. It is confirmed when it reaches a mark or a result that nothing reads, or when an op that both runs
share merely waters it down, as a mean does. It is dropped if on every path the runs make up for it.
"""

import heapq
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from analyzer.findings.diff.answer import Change, Reason
from analyzer.findings.diff.arguments import changes, follows_dtype, is_spelling, number_pairs
from analyzer.findings.diff.operators import Trait
from analyzer.findings.diff.pairing import Pairing, PairKind
from analyzer.findings.diff.tolerance import FAR, GAIN, GROSS, ROUNDING_RMS, growth, rounding, term_shares
from analyzer.reading.arrays import Array

_LONGEST_REWRITE = 20_000  # a difference that outlasts this many shared ops is real
# Worst cases seldom meet, so through a long rewrite the feared error stays near that of its worst op.
_MOST_COMPOUNDING = 16


@dataclass(frozen=True, order=True)
class Suspect:
    """A difference first seen at `pair`: in its input `link`, or if that is None, in what the op made."""

    pair: int
    reason: Reason = field(compare=False)
    link: int | None = field(default=None, compare=False)
    allowed: float = field(default=0.0, compare=False)
    arguments: tuple[Change, ...] = field(default=(), compare=False)
    excusable: bool = field(default=False, compare=False)  # it does not count where it has no effect
    far: int | None = field(default=None, compare=False)  # for lost precision: the input where results are far apart
    magnifier: int | None = field(default=None, compare=False)  # and the pair across which the error grew most


class _Fault(NamedTuple):
    link: int
    suspect: Suspect
    allowed: float


class Judge:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.inputs, self.outputs = pairing.inputs, pairing.outputs
        self.differing = np.zeros(len(pairing.kind), bool)  # pairs that hold or carry a suspect
        self.confirmed_at: dict[int, int] = {}  # for the pair of a suspect, the input at which it was confirmed
        self._taint: tuple[dict[int, Suspect], dict[int, Suspect]] = {}, {}
        self._carriers: dict[int, int] = {}
        self._reestimated: set[int] = set()
        self._worst_op: tuple[dict[int, float], dict[int, float]] = {}, {}
        self._confirmed: Suspect | None = None
        self._queue: list[int] = pairing.doubtful().tolist()

    def run(self) -> Suspect | None:
        """The earliest suspect that is confirmed."""
        last, deadline = -1, math.inf
        while self._queue and last < deadline:
            pair = heapq.heappop(self._queue)
            if pair == last:
                continue
            last = pair
            self._judge(pair)
            if self._confirmed:
                if min(self._carriers, default=pair) >= self._confirmed.pair:
                    break
                deadline = min(deadline, pair + _LONGEST_REWRITE)  # an earlier suspect may yet be confirmed
        return self._confirmed

    def cleared(self, side: int) -> Array:
        """For each value of one run, whether it is the result of a pair that agrees."""
        outputs = self.outputs
        agree = ~self.differing[outputs.pair] & (outputs.distance <= outputs.allowed.clip(max=FAR))
        cleared = np.zeros(len(self.pairing.blocks[side].source), bool)
        cleared[(outputs.a, outputs.b)[side][agree]] = True
        return cleared

    def noise(self, link: int) -> float:
        """The distance that rounding has been seen to cause before this input, with a margin."""
        stop = self.outputs.starts[self.inputs.pair[link]]
        rows = slice(max(stop - 200, 0), stop)
        seen = self.outputs.distance[rows][~self.differing[self.outputs.pair[rows]]]
        typical = float(np.quantile(seen, 0.9, method="lower")) if len(seen) else 0.0
        eps = self.outputs.eps[rows].max(initial=self.inputs.eps[link])
        return GAIN * typical + float(rounding(eps, self.inputs.scale[link]))

    def _confirm(self, suspect: Suspect, link: int | None = None) -> None:
        if link is not None:
            self.confirmed_at.setdefault(suspect.pair, link)
        self._confirmed = min(suspect, self._confirmed or suspect)

    def _judge(self, pair: int) -> None:
        faults, error = [], 0.0
        for link in self.inputs.rows(pair):
            suspect, link_error = self._judge_input(pair, link)
            error = max(error, link_error)
            if suspect:
                faults.append(_Fault(link, suspect, self._allowed(link, link_error)))
        if self.pairing.kind[pair] != PairKind.OP:
            for fault in faults:
                self._confirm(fault.suspect, fault.link)
            return
        rows = np.arange(self.outputs.starts[pair], self.outputs.starts[pair + 1])
        bounds = self.pairing.close_bound(rows, error)
        apart = self.outputs.distance[rows] > bounds
        suspect = min(fault.suspect for fault in faults) if faults else self._judge_op(pair, rows, bounds)
        if suspect is None:
            return
        self.differing[pair] = True
        if len(rows) and self.pairing.a.values.row[self.outputs.a[rows[0]]] < 0:
            apart[:] = True  # what was not measured cannot clear a suspect
        if apart.any():
            self._carry(suspect, rows[apart], float(bounds.max()) / GAIN / 2 if error else 0.0)
        numel = self.pairing.a.values.numel[self.outputs.a[rows]]
        only_statistics = not suspect.excusable and bool((numel[apart] < numel[:1]).all())  # as a norm saves them
        if faults and (only_statistics or not apart.any()) and self._waters_down(pair, faults, rows):
            self._confirm(suspect, faults[0].link)

    def _judge_input(self, pair: int, link: int) -> tuple[Suspect | None, float]:
        """What is wrong with an input, and the error that rounding may have left in it."""
        pairing, inputs = self.pairing, self.inputs
        sources = int(pairing.a.source[inputs.a[link]]), int(pairing.b.source[inputs.b[link]])
        if not pairing.loud[link] and sources[0] not in self._taint[0]:
            return None, float(pairing.input_error[link])
        distance = float(inputs.distance[link])
        if pairing.given[link]:
            return self._judge_given(pair, link), 0.0
        error = max(self._inherited(side, link) for side in (0, 1))
        allowed = self._allowed(link, error)
        upstream = [self._taint[side][sources[side]] for side in (0, 1) if sources[side] in self._taint[side]]
        unseen = pairing.a.values.unwritten[inputs.a[link]] or (pairing.wired[link] and not pairing.in_order[link])
        hidden = bool(upstream and unseen)
        if distance <= allowed and not hidden and (upstream or not pairing.altered[link]):
            self._settle(link, sources)
            return None, max(distance, error * (not pairing.in_order[link]))
        if upstream:
            return min(upstream), error
        if pairing.wired[link] and self._is_same_part(link):
            return None, distance
        return Suspect(pair, "structure", link, min(allowed, distance) * (distance > allowed), excusable=True), error

    def _allowed(self, link: int, error: float) -> float:
        scale = self.inputs.scale[link]
        return float(self.pairing.tolerance.bound(GAIN * error + rounding(self.inputs.eps[link], scale), scale))

    def _judge_given(self, pair: int, link: int) -> Suspect:
        """A value from outside is no rewrite's intermediate, unless the other run has it elsewhere or reordered."""
        a, b = self.pairing.blocks
        ours, theirs = a.root[self.inputs.a[link]], b.root[self.inputs.b[link]]
        allowed = 0.0 if self.pairing.altered[link] else float(self.inputs.allowed[link])
        suspect = Suspect(pair, "input", link, allowed)
        alike = a.values.geometry[ours] == b.values.geometry[theirs] and a.values.dtype[ours] == b.values.dtype[theirs]
        moved = int(a.values.fingerprint(ours)) in self._given_to_b or self.pairing.is_rearranged(link)
        if self.inputs.distance[link] < GROSS or (alike and not moved):
            self._confirm(suspect)
        return suspect

    @cached_property
    def _given_to_b(self) -> set[int]:
        b = self.pairing.b
        return set(np.unique(b.values.fingerprint(np.flatnonzero(b.source < 0))).tolist())

    def _is_same_part(self, link: int) -> bool:
        """Whether both read the same part of a storage, where the error may be denser than in what was last written."""
        (a, b), ours, theirs = self.pairing.blocks, self.inputs.a[link], self.inputs.b[link]
        partial = a.values.numel[ours] != a.values.numel[a.source[ours]]
        same = a.values.geometry[ours] == b.values.geometry[theirs] and a.offsets[ours] == b.offsets[theirs]
        earlier = self.outputs.distance[: self.outputs.starts[self.inputs.pair[link]]][-_LONGEST_REWRITE:]
        rounded = self.pairing.carried > 0 or earlier.any()
        return bool(partial and same and rounded and self.pairing.tolerance.derived and self.inputs.distance[link] <= 2)

    def _settle(self, link: int, sources: tuple[int, int]) -> None:
        """From here on, what was measured replaces what was feared."""
        for side, value in enumerate((self.inputs.a[link], self.inputs.b[link])):
            numel = self.pairing.blocks[side].values.numel
            unpaired = sources[side] >= 0 and self.pairing.partner[side][sources[side]] < 0
            if unpaired and numel[value] == numel[sources[side]] and self.pairing.in_order[link]:
                self.pairing.error[side][sources[side]] = self.inputs.distance[link]
                self._taint[side].pop(sources[side], None)
                self._worst_op[side].pop(sources[side], None)

    def _inherited(self, side: int, link: int) -> float:
        """The error that rounding may have left in one run's value, relative to the larger of the two values."""
        block, errors = self.pairing.blocks[side], self.pairing.error[side]
        value = int((self.inputs.a, self.inputs.b)[side][link])
        stack, entered = [int(block.source[value])], set()
        while stack:
            source = stack[-1]
            if side and source >= 0 and self._is_out_of_turn(source, link):
                errors[source] = math.nan
            if source < 0 or not math.isnan(errors[source]):
                stack.pop()
            elif source in entered:
                self._pass_through(side, stack.pop())
            else:
                entered.add(source)
                stack += block.source[block.reads_of(block.writer[source])].tolist()
        return self._error_of(side, value) * float(block.values.rms(value) / (self.inputs.scale[link] or 1.0))

    def _is_out_of_turn(self, source: int, link: int) -> bool:
        """Whether the second run made this earlier than the first did, so that its distance is not yet vetted."""
        pairing = self.pairing
        partner = pairing.partner[1][source]
        if partner < 0 or source in self._reestimated:
            return False
        if pairing.a.position[pairing.a.writer[partner]] < pairing.a.position[pairing.nodes[0][self.inputs.pair[link]]]:
            return False
        self._reestimated.add(source)
        return True

    def _error_of(self, side: int, value: int) -> float:
        block = self.pairing.blocks[side]
        if block.source[value] < 0:
            return 0.0 if block.is_outside(value) else self.pairing.carried
        return max(0.0, float(self.pairing.error[side][block.source[value]]))

    def _pass_through(self, side: int, made: int) -> None:
        """Work out the error and the suspect of a value that an unpaired op made."""
        block, taint = self.pairing.blocks[side], self._taint[side]
        op = block.writer[made]
        reads, traits = block.reads_of(op), int(block.traits[op])
        sources = block.source[reads].tolist()
        errors = np.array([self._error_of(side, value) for value in reads])
        worst = np.array([self._worst_op[side].get(*pair) for pair in zip(sources, errors, strict=True)])
        shares = term_shares(block, op)
        error, single = (float((one * shares).max(initial=0)) for one in (errors, worst))
        if error and (traits & Trait.JUMPS or not block.values.eps[made]):
            error = single = math.sqrt(error)  # about this share of the elements flips
        if reads and not traits & Trait.EXACT:
            own = ROUNDING_RMS * float(block.path_eps[[*reads, made]].max())
            factor = float(growth(block, op, block.values.rms(made), most=math.inf))
            error, single = math.hypot(error, own) * factor, max(single, own * factor)
        self._worst_op[side][made] = single
        self.pairing.error[side][made] = min(error, _MOST_COMPOUNDING * single, max(single, FAR / GAIN), 1.0)
        if suspects := [taint[source] for source in sources if source in taint]:
            taint[made] = min(suspects)

    def _judge_op(self, pair: int, rows: Array, bounds: Array) -> Suspect | None:
        """What is wrong with an op whose inputs agree."""
        pairing, distances = self.pairing, self.outputs.distance[rows]
        apart, worst = bool((distances > bounds).any()), float(distances.max(initial=0))
        beyond = bool((distances > np.maximum(bounds, self.outputs.allowed[rows])).any())
        if not (apart or pairing.tolerance.derived):
            return None
        suspect = Suspect(pair, "kernel", None, float(bounds.max(initial=0)))
        if changed := self.changed_arguments(pair, apart, worst > 0):
            suspect = replace(suspect, reason="argument", arguments=changed, excusable=all(map(follows_dtype, changed)))
            if worst < GROSS and not suspect.excusable:
                self._confirm(suspect)
            return suspect
        if self._drew_other_numbers(pair, apart, worst > 0):
            suspect = replace(suspect, reason="rng")
        elif not beyond:
            return None
        elif unordered := [link for link in self.inputs.rows(pair) if self._is_laid_out_otherwise(link)]:
            return Suspect(pair, "structure", max(unordered, key=self._is_turned_in_one), excusable=True)
        elif math.isinf(worst) and self._may_be_mask(int(rows[distances.argmax()])):
            return replace(suspect, excusable=True)
        self._confirm(suspect)
        return suspect

    def _is_laid_out_otherwise(self, link: int) -> bool:
        """Whether inputs that agree as summaries may still differ as tensors: by a transpose or a reshape."""
        a, b = self.pairing.a.values, self.pairing.b.values
        shapes = a.layouts[a.layout[self.inputs.a[link]]].shape, b.layouts[b.layout[self.inputs.b[link]]].shape
        return not self.pairing.in_order[link] or shapes[0] != shapes[1]

    def _is_turned_in_one(self, link: int) -> bool:
        """Whether both views are of tensors that agree in order, so that the views themselves cannot."""
        rows = slice(link, link + 1)
        distance = self.pairing.a.values.distance_as_measured(
            self.inputs.a[rows], self.pairing.b.values, self.inputs.b[rows]
        )
        return bool(distance[0] < GROSS and not self.pairing.in_order[link])

    def _may_be_mask(self, row: int) -> bool:
        """Whether the results differ only in their count of -inf, as when `finfo.min` is added in a narrow dtype."""
        values = self.pairing.a.value(self.outputs.a[row]), self.pairing.b.value(self.outputs.b[row])
        return len({(one.summary.nan, one.summary.pos_inf) for one in values if one and one.summary}) == 1

    def changed_arguments(self, pair: int, apart: bool, other_bits: bool) -> tuple[Change, ...]:
        def counts(change: Change) -> bool:
            if is_spelling(change) or follows_dtype(change):
                return apart
            return not self._came_from_item(pair, change) and (other_bits or bool(number_pairs(change)))

        return tuple(filter(counts, changes(*self._arguments(pair))))

    def _arguments(self, pair: int) -> list[dict[str, object]]:
        return [side.of(nodes[pair]) for side, nodes in zip(self.pairing.arguments, self.pairing.nodes, strict=True)]

    def _came_from_item(self, pair: int, change: Change) -> bool:
        """Whether a number differs in just the proportion of one that `.item()` took out of a tensor before."""
        pairs, distances = self._items
        recent = distances[: np.searchsorted(pairs, pair)][-1000:]
        ratios = [abs(a - b) / max(abs(a), abs(b)) for a, b in number_pairs(change)]
        return bool(ratios) and all(np.isclose(recent, ratio, rtol=0.01, atol=0).any() for ratio in ratios)

    @cached_property
    def _items(self) -> tuple[Array, Array]:
        distances = self.inputs.per_pair(self.inputs.distance)
        pairs = np.flatnonzero(
            (self.pairing.kind == PairKind.OP) & (np.diff(self.outputs.starts) == 0) & (distances > 0)
        )
        return pairs, distances[pairs]

    def _drew_other_numbers(self, pair: int, apart: bool, other_bits: bool) -> bool:
        pairing = self.pairing
        ours, theirs = (
            side.generators[nodes[pair]] for side, nodes in zip(pairing.arguments, pairing.nodes, strict=True)
        )
        if not (ours and theirs) or self._arguments(pair)[0].get("dropout_p") == 0:
            return False
        exact = not any(pairing.input_error[link] for link in self.inputs.rows(pair))
        return bool(other_bits if ours != theirs else apart and exact)

    def _waters_down(self, pair: int, faults: list[_Fault], rows: Array) -> bool:
        """Whether results agree only because the op hides a difference, and not because the runs made up for it."""
        (a, b), inputs = self.pairing.blocks, self.inputs
        links = [fault.link for fault in faults]
        distance = float(inputs.distance[links].max())
        excusable = all(fault.suspect.excusable for fault in faults)
        if excusable and len(rows) and not self.outputs.distance[rows].any():
            return False
        if distance < GROSS:  # or else it only lay in another order, which a transpose has undone
            return bool(self.pairing.in_order[links].any() or distance > faults[0].allowed)
        traits = int(a.traits[self.pairing.nodes[0][pair]])
        if math.isinf(distance) or len(faults) > 1 or changes(*self._arguments(pair)):
            return not len(rows)
        if self.pairing.is_rearranged(links[0]) and self._began_in_views(faults[0].suspect):
            others = [link for link in inputs.rows(pair) if link != links[0]]
            if traits & Trait.REDUCES or not self.pairing.in_order[others].all():  # these may be reordered to match
                return False
        if traits & Trait.REDUCES and faults[0].suspect.pair == pair:  # a sum does not care for the order
            unordered = a.values.distance(inputs.a[links], b.values, inputs.b[links], ordered=False)
            return not (excusable and unordered[0] <= faults[0].allowed)
        return not (excusable and traits & Trait.INVARIANT)

    def _began_in_views(self, suspect: Suspect) -> bool:
        """Whether the runs only lay a tensor out otherwise, as time-major or batch-major, with no op that moves it."""
        if suspect.link is None or not self.pairing.is_rearranged(suspect.link):
            return False
        values = self.inputs.a[suspect.link], self.inputs.b[suspect.link]
        for block, unpaired, value in zip(self.pairing.blocks, self.pairing.unpaired, values, strict=True):
            writer = block.writer[block.source[value]]
            if writer >= 0 and unpaired[writer] and block.traits[writer] & int(Trait.EXACT):
                return False
        return True

    def _carry(self, suspect: Suspect, rows: Array, error: float) -> None:
        pairing = self.pairing
        self._carriers[suspect.pair] = self._carriers.get(suspect.pair, 0) + 1
        if self._carriers[suspect.pair] > _LONGEST_REWRITE:
            self._confirm(suspect)
        sources, readers = self._readers
        for row, ours, theirs in zip(rows, self.outputs.a[rows].tolist(), self.outputs.b[rows].tolist(), strict=True):
            self._taint[0][ours] = self._taint[1][theirs] = suspect
            pairing.error[0][ours] = pairing.error[1][theirs] = error
            is_main = row == self.outputs.starts[self.outputs.pair[row]]
            if is_main and not (pairing.a.is_read[ours] or pairing.b.is_read[theirs]):
                self._confirm(suspect)
            start, stop = sources.searchsorted(np.array([ours, ours + 1], sources.dtype))
            for reader in readers[start:stop].tolist():
                heapq.heappush(self._queue, reader)

    @cached_property
    def _readers(self) -> tuple[Array, Array]:
        """The sources of the first run's inputs, sorted, and the pairs that read them."""
        sources = self.pairing.a.source[self.inputs.a]
        order = np.argsort(sources, kind="stable")
        return sources[order], self.inputs.pair[order]
