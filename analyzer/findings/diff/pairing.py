"""Measures two aligned blocks against each other, and picks the few pairs that need a closer look."""

from enum import IntEnum

import numpy as np

from analyzer.findings.diff import elements
from analyzer.findings.diff.align import align_ops
from analyzer.findings.diff.arguments import Arguments
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.counterparts import Counterparts
from analyzer.findings.diff.operators import Trait
from analyzer.findings.diff.outcomes import Outcomes, Parts
from analyzer.findings.diff.tolerance import GAIN, GROSS, HALF, Tolerance, growth, own_rounding, rounding, shrinkage
from analyzer.reading.arrays import Array, group_max, join_in_order, spread, starts_of, token
from recorder.tracefile.schema import MarkFlag, OpFlag, Role

_SAME_KERNEL_GAIN = 1e3  # torch's own kernel, given inputs that differ by rounding, is doubted only beyond this


class PairKind(IntEnum):
    OP = 0
    MARK = 1
    END = 2  # unlike ops whose results nothing reads, in the same place
    PARTS = 3  # marks that can be compared only as bags; the largest of each run stands for them


class Side:
    """One value from each block for every row, grouped by pair: either what the pairs read or what they made."""

    def __init__(self, blocks: tuple[Block, Block], counts: Array, ours: Array, theirs: Array) -> None:
        a, b = blocks
        self.starts, self.pair = starts_of(counts), spread(counts)[0]
        self.a, self.b = ours, theirs
        self.distance = a.values.distance(ours, b.values, theirs)
        self.scale = np.maximum(a.values.rms(ours), b.values.rms(theirs))
        self.eps = np.maximum(a.path_eps[ours], b.path_eps[theirs])
        self.allowed = np.zeros(len(ours), np.float32)

    def rows(self, pair: int) -> range:
        return range(self.starts[pair], self.starts[pair + 1])

    def per_pair(self, numbers: Array) -> Array:
        return group_max(numbers, self.starts)


class Pairing:
    """Pairs are numbered in the order of the first run. `carried` is the largest error left by earlier blocks."""

    def __init__(self, a: Block, b: Block, tolerance: Tolerance, carried: float, tf32: bool) -> None:
        self.a, self.b = self.blocks = a, b
        self.tolerance, self.carried = tolerance, carried
        self.arguments = Arguments(a), Arguments(b)
        self.counterparts, self.outcomes = Counterparts(a, b), Outcomes(a, b)
        self._find_pairs()
        self.inputs, self.outputs = self._pair_inputs(), self._pair_outputs()
        self._use_saved_tensors()
        # For each written value: its partner in the other run, and its distance from it (nan until that is known).
        self.partner = np.full(len(a.source), -1, np.int32), np.full(len(b.source), -1, np.int32)
        self.partner[0][self.outputs.a], self.partner[1][self.outputs.b] = self.outputs.b, self.outputs.a
        self.error = np.full(len(a.source), np.nan, np.float32), np.full(len(b.source), np.nan, np.float32)
        self.error[0][self.outputs.a] = self.error[1][self.outputs.b] = self.outputs.distance.clip(max=1)
        self._bound_inputs()
        self._bound_outputs(tf32)

    def _find_pairs(self) -> None:
        a, b = self.blocks
        ops, marks = align_ops(a, b, self.counterparts, self.outcomes.stored_otherwise), self.outcomes.partner
        paired = np.flatnonzero(ops >= 0)
        self.unpaired = a.computes.copy(), b.computes.copy()
        self.unpaired[0][paired] = self.unpaired[1][ops[paired]] = False
        marked = np.flatnonzero(marks >= 0)
        marked = marked[_is_scaled(a)[marked] == _is_scaled(b)[marks[marked]]]
        ends = self._loose_ends()
        parts, largest = self._computed_parts()
        ours = np.concatenate([paired, marked + a.op_count, ends[0], largest[0] + a.op_count])
        theirs = np.concatenate([ops[paired], marks[marked] + b.op_count, ends[1], largest[1] + b.op_count])
        kinds = np.repeat(np.array(list(PairKind), np.uint8), [len(paired), len(marked), len(ends[0]), len(parts)])
        order = np.argsort(a.position[ours], kind="stable")
        self.nodes = ours[order].astype(np.int32), theirs[order].astype(np.int32)
        self.kind = kinds[order]
        self.is_mark = (self.kind == PairKind.MARK) | (self.kind == PairKind.PARTS)
        first = len(order) - len(parts)
        self.parts = {pair: parts[order[pair] - first] for pair in np.flatnonzero(self.kind == PairKind.PARTS).tolist()}

    def _computed_parts(self) -> tuple[list[Parts], Array]:
        """Weights that no op changed count only through what is made of them."""
        kept, largest, scaled = [], [], [_is_scaled(block) for block in self.blocks]
        for parts in self.outcomes.parts:
            sides = list(zip(self.blocks, parts.marks, strict=True))
            marks = [own[block.values.bags(block.mark_value[own]).squares.argmax()] for block, own in sides]
            is_made = any((block.source[block.mark_value[own]] >= 0).any() for block, own in sides)
            if is_made and scaled[0][marks[0]] == scaled[1][marks[1]]:
                kept.append(parts)
                largest.append(marks)
        return kept, np.array(largest, int).reshape(-1, 2).T

    def _loose_ends(self) -> tuple[Array, Array]:
        ends, names = [], []
        for block, unpaired in zip(self.blocks, self.unpaired, strict=True):
            used = group_max(block.is_read[block.writes[:-1]], block.write_starts[: block.op_count + 1])
            ops = np.flatnonzero(unpaired & ~used & (np.diff(block.write_starts)[: block.op_count] > 0))
            ends.append(ops)
            names.append(token(block.op_step[ops], block.phase[ops], block.values.numel[block.first_write(ops)]))
        left, right = join_in_order(*names)
        return ends[0][left], ends[1][right]

    def _pair_inputs(self) -> Side:
        (a, b), (ours, theirs) = self.blocks, self.nodes
        is_end = self.kind == PairKind.END
        counts = np.where(is_end, 1, np.diff(a.read_starts)[ours])
        pair, place = spread(counts)
        left = a.reads[(a.read_starts[ours][pair] + place).clip(max=len(a.reads) - 1)]
        right = b.reads[(b.read_starts[theirs][pair] + place).clip(max=len(b.reads) - 1)]
        left[is_end[pair]], right[is_end[pair]] = a.first_write(ours[is_end]), b.first_write(theirs[is_end])
        ops = np.flatnonzero((self.kind == PairKind.OP) & (counts == 2))
        self._swap_commuted(starts_of(counts)[ops[a.traits[ours[ops]] & int(Trait.COMMUTES) != 0]], left, right)
        self._look_before_copies(np.flatnonzero(self.kind[pair] == PairKind.MARK), left, right)
        inputs = Side(self.blocks, counts, left, right)
        inputs.distance[((left < 0) != (right < 0)) & (inputs.scale > 0)] = np.inf  # a gradient that is None in one
        inputs.distance[inputs.starts[list(self.parts)]] = [parts.distance for parts in self.parts.values()]
        return inputs

    def _look_before_copies(self, rows: Array, left: Array, right: Array) -> None:
        """A transposed view cannot be held against a contiguous copy, but it can against the view that was copied."""
        a, b = self.blocks
        for row in rows[a.values.frame[left[rows]] != b.values.frame[right[rows]]].tolist():
            for block, own, wanted in ((a, left, b.values.frame[right[row]]), (b, right, a.values.frame[left[row]])):
                value = int(own[row])
                while value >= 0 and block.values.frame[value] != wanted:
                    value = block.before_copy(value)
                if value >= 0:
                    own[row] = value
                    break

    def _swap_commuted(self, firsts: Array, left: Array, right: Array) -> None:
        def distance(rows: Array, other_rows: Array) -> Array:
            return self.a.values.distance(left[rows], self.b.values, right[other_rows]).clip(max=2)

        straight = distance(firsts, firsts) + distance(firsts + 1, firsts + 1)
        firsts, straight = firsts[straight > 0], straight[straight > 0]
        rows = firsts[2 * (distance(firsts, firsts + 1) + distance(firsts + 1, firsts)) < straight]
        right[rows], right[rows + 1] = right[rows + 1], right[rows]

    def _pair_outputs(self) -> Side:
        (a, b), (ours, theirs) = self.blocks, self.nodes
        counts = np.minimum(np.diff(a.write_starts)[ours], np.diff(b.write_starts)[theirs]) * (self.kind == PairKind.OP)
        pair, place = spread(counts)
        left, right = a.writes[a.write_starts[ours][pair] + place], b.writes[b.write_starts[theirs][pair] + place]
        kept = (place == 0) | (a.values.numel[left] == b.values.numel[right])  # backends save other things on the side
        return Side(self.blocks, np.bincount(pair[kept], minlength=len(ours)), left[kept], right[kept])

    def _use_saved_tensors(self) -> None:
        saved = elements.saved_values(self.a), elements.saved_values(self.b)
        traces = self.a.rows.trace, self.b.rows.trace
        for side in (self.inputs, self.outputs):
            for row in np.flatnonzero(saved[0][side.a] & saved[1][side.b] & (side.distance > 0)).tolist():
                if tensors := elements.load_both(traces, self.a.value(side.a[row]), self.b.value(side.b[row])):
                    side.distance[row] = elements.exact_distance(tensors, side.scale[row], self.tolerance)

    def _bound_inputs(self) -> None:
        (a, b), inputs = self.blocks, self.inputs
        ours, theirs = a.source[inputs.a], b.source[inputs.b]
        self.in_order = a.values.frame[inputs.a] == b.values.frame[inputs.b]
        self.in_order &= self.kind[inputs.pair] != PairKind.PARTS
        self.wired = (ours >= 0) & (self.partner[0][ours] == theirs) & (theirs >= 0)
        self._rewire(np.flatnonzero(~self.wired & (ours >= 0) & (theirs >= 0)))
        self.given = (ours < 0) & (theirs < 0)
        earlier = self.given & ~(a.is_outside(inputs.a) & b.is_outside(inputs.b)) & (self.carried > 0)
        inherited = np.where(
            self.wired, np.fmax(self.error[0][ours], self.error[1][theirs]), np.float32(self.carried) * earlier
        )
        inputs.allowed[:] = self.tolerance.bound(GAIN * inherited + rounding(inputs.eps, inputs.scale), inputs.scale)
        self.input_error = np.maximum(inputs.distance.clip(max=1), inherited * ~earlier)
        self.altered = np.zeros(len(ours), bool)
        if self.tolerance.derived:
            self._find_other_bits(np.flatnonzero(self.given & ~earlier))
            crossing = np.flatnonzero(~self.wired & ~self.given & self.in_order & (inputs.distance > 0))
            self._find_insertions(crossing, 0)
            self._find_insertions(crossing, 1)
        self.loud = (inputs.distance > inputs.allowed) | self.altered
        for side in (0, 1):
            self._settle(~self.loud & ~self.wired & self.in_order, side)

    def _rewire(self, rows: Array) -> None:
        """An extra op that gave back the very bits of a paired result, as `x * 1` does, passes that result on."""
        sources = self.a.source[self.inputs.a[rows]], self.b.source[self.inputs.b[rows]]
        for side, block in enumerate(self.blocks):
            before, after = self.partner[1 - side][sources[1 - side]], sources[side]
            extra = (before >= 0) & (self.partner[side][after] < 0) & (block.values.row[after] >= 0)
            near = (self.inputs.distance[rows] < GROSS) & self.in_order[rows]
            self.wired[rows] |= extra & near & ~block.values.unequal(before, block.values, after)

    def _settle(self, quiet: Array, side: int) -> None:
        """Note the error of those results of unpaired ops that a later pair found to agree, whole."""
        block, values = self.blocks[side], (self.inputs.a, self.inputs.b)[side]
        rows = np.flatnonzero(quiet & (block.source[values] >= 0) & (block.values.row[values] >= 0))
        sources = block.source[values[rows]]
        whole = (block.values.numel[sources] == block.values.numel[values[rows]]) & (self.partner[side][sources] < 0)
        self.error[side][sources[whole]] = self.inputs.distance[rows[whole]]

    def _find_other_bits(self, rows: Array) -> None:
        """Values from outside must match bitwise where their dtypes do, also if a cast then hides the difference."""
        a, b = self.blocks
        ours, theirs = a.root[self.inputs.a[rows]], b.root[self.inputs.b[rows]]
        alike = (a.values.dtype[ours] == b.values.dtype[theirs]) & (a.values.frame[ours] == b.values.frame[theirs])
        for block, roots, values in ((a, ours, self.inputs.a[rows]), (b, theirs, self.inputs.b[rows])):
            alike &= block.values.numel[roots] == block.values.numel[values]
        # A weight that is stored transposed, and turned back by a view and a copy, has other bits and is no fault.
        turned_back = (a.values.distance(ours, b.values, theirs) > GROSS) & (self.inputs.distance[rows] < GROSS)
        self.altered[rows] = alike & a.values.unequal(ours, b.values, theirs) & ~turned_back

    def _find_insertions(self, rows: Array, side: int) -> None:
        """Where one run passes a value on as it is, the other's extra ops may change it only by their own rounding.

        Both values are then from one run, so the error between the runs does not blur the comparison.
        """
        values = self.inputs.a[rows], self.inputs.b[rows]
        block, other = self.blocks[side], self.blocks[1 - side]
        plain = other.source[values[1 - side]]
        before, after = self.partner[1 - side][plain], block.source[values[side]]
        found = (before >= 0) & (after >= 0) & (self.partner[side][after] < 0) & (self.error[side][before] < GROSS)
        found &= block.values.numel[after] == block.values.numel[values[side]]
        change = block.values.distance(before, block.values, after)
        limit = own_rounding(np.maximum(block.values.eps[before], block.path_eps[values[side]]))
        self.altered[rows] |= found & (change > limit) & (change < GAIN * self.inputs.distance[rows])

    def _bound_outputs(self, tf32: bool) -> None:
        (a, b), inputs, outputs = self.blocks, self.inputs, self.outputs
        pair, ops = outputs.pair, self.nodes[0][outputs.pair]
        traits = a.traits[ops]
        outputs.eps = np.maximum(outputs.eps, inputs.per_pair(inputs.eps)[pair])
        if tf32:
            outputs.eps = np.where(traits & int(Trait.TF32), outputs.eps.clip(min=HALF.eps), outputs.eps)
        error = inputs.per_pair(self.input_error)[pair]
        unseen = (a.values.row[outputs.a] < 0) | (b.values.row[outputs.b] < 0)  # as a collective's result is
        self.error[0][outputs.a[unseen]] = self.error[1][outputs.b[unseen]] = error[unseen]
        bound = self.close_bound(np.arange(len(pair)), error)
        wide = _SAME_KERNEL_GAIN * (error + outputs.eps) * shrinkage(a, ops, outputs.scale)
        unstable = (traits & int(Trait.JUMPS | Trait.STEEP) != 0) | (a.values.eps[outputs.a] == 0)
        inexact = (error > 0) | (a.values.dtype[outputs.a] != b.values.dtype[outputs.b])
        wide = np.where(unstable & inexact, 2.0, wide)
        # Inputs that could only be compared without their order may be transposed, which only the result shows.
        wide = np.where(inputs.per_pair(~self.in_order)[pair] & ~(unstable & inexact), wide.clip(max=GROSS), wide)
        other_kernel = inputs.per_pair(a.values.geometry[inputs.a] != b.values.geometry[inputs.b])[pair]
        trusted = (traits & int(Trait.FOREIGN) == 0) & (inexact | other_kernel | tf32) & ~self._underflowed(error)
        outputs.allowed[:] = self.tolerance.bound(np.where(trusted, np.maximum(bound, wide), bound), outputs.scale)

    def _underflowed(self, error: Array) -> Array:
        (a, b), outputs = self.blocks, self.outputs
        vanished = np.minimum(a.values.rms(outputs.a), b.values.rms(outputs.b)) == 0
        cancels = a.traits[self.nodes[0][outputs.pair]] & int(Trait.CANCELS) != 0
        tiny = (outputs.scale < HALF.smallest) & (outputs.eps == HALF.eps)
        return np.asarray(vanished & tiny & ~cancels & (error < GROSS))

    def close_bound(self, rows: Array, error: Array | float) -> Array:
        """The distance up to which these outputs agree, given the error in their inputs."""
        scale, eps = self.outputs.scale[rows], self.outputs.eps[rows]
        factor = growth(self.a, self.nodes[0][self.outputs.pair[rows]], scale)
        return self.tolerance.bound(factor * (GAIN * error + rounding(eps, scale)), scale)

    def is_rearranged(self, link: int) -> bool:
        """Whether the two inputs hold the same numbers in another order."""
        inputs, rows = self.inputs, slice(link, link + 1)
        apart = self.a.values.bags(inputs.a[rows]).distance(self.b.values.bags(inputs.b[rows]))[0]
        return bool(inputs.distance[link] > GROSS and apart <= rounding(inputs.eps[link], inputs.scale[link]))

    def doubtful(self) -> Array:
        """The pairs that the bounds alone do not clear."""
        doubt = self.inputs.per_pair(self.loud) | self.outputs.per_pair(self.outputs.distance > self.outputs.allowed)
        pairs = np.flatnonzero(self.kind == PairKind.OP)
        ours, theirs = self.nodes[0][pairs], self.nodes[1][pairs]
        left, right = self.arguments
        doubt[pairs] |= left.hashes[ours] != right.hashes[theirs]
        doubt[pairs] |= (left.generators[ours] != 0) & (self.outputs.per_pair(self.outputs.distance)[pairs] > 0)
        return np.flatnonzero(doubt)


def _is_scaled(block: Block) -> Array:
    """For each mark, whether it holds a loss or gradient that a `GradScaler` has scaled and not yet unscaled."""
    scaled_steps = block.op_step[block.op_flags & int(OpFlag.SCALES_LOSS) != 0]
    before_update = block.rows.column("marks", "flags") & int(MarkFlag.BEFORE_UPDATE) != 0
    in_backward = (block.mark_role == Role.ROOT) | (block.mark_role == Role.GRADIENT) & ~before_update
    return np.asarray(in_backward & np.isin(block.mark_step, scaled_steps))
