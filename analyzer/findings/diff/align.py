"""Pairs the ops of two blocks. Views, copies and casts take no part, and pairs may cross, as reordered code does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from analyzer.findings.diff.block import Block
from analyzer.findings.diff.counterparts import Counterparts
from analyzer.findings.diff.tolerance import rounding
from analyzer.reading.arrays import Array, join_in_order, mapped, spread, token
from recorder.tracefile.schema import MarkFlag, Phase, Role

_REACH = 12  # how many candidates are tried on each side of an op's expected place
_ALIKE = 1e-3  # values this near, or within `_ALIKE_EPS` roundings, are taken for the same quantity
_ALIKE_EPS = 16
_MOST_ALIKE = 0.15

Test = Callable[[Array, Array], Array]


class _Tokens:
    """What a block's ops are recognised by. Nothing here depends on a path, a line number or an index."""

    def __init__(self, block: Block) -> None:
        self.block = block
        ops = np.arange(block.op_count)
        operator = block.texts.operator
        family = mapped(block.operator, lambda one: hash((operator(one).family, "_foreach_" in operator(one).name)))
        # A backward kernel leaves out the gradients that nobody needs, which shifts its other outputs.
        outputs = np.diff(block.write_starts)[ops] * (block.phase == Phase.BACKWARD)
        self.kind = token(block.op_step, family, np.diff(block.read_starts)[ops], outputs)
        self.size = block.values.numel[block.first_write(ops)]
        self.module = token(block.phase, block.text_hashes(block.module_ids()))

    def exact(self) -> Array:
        return token(self.kind, self.size, self.module, self.block.code_hashes())

    def in_module(self) -> Array:
        return token(self.kind, self.size, self.module)

    def in_phase(self) -> Array:
        return token(self.kind, self.size, self.block.phase)

    def any_size(self) -> Array:
        return token(self.kind, self.block.phase)


class _Aligner:
    def __init__(self, a: Block, b: Block, counterparts: Counterparts, stored_otherwise: bool) -> None:
        self.a, self.b = a, b
        self.counterparts, self.stored_otherwise = counterparts, stored_otherwise
        self.tokens = _Tokens(a), _Tokens(b)
        self.partner = np.full(a.op_count, -1, np.int32)
        self.free = a.computes.copy(), b.computes.copy()

    def run(self) -> Array:
        """Ops with the same name are paired at once if their results agree; else a better partner is sought first."""
        ours, theirs = self._joined(_Tokens.exact)
        in_step = len(ours) == self.free[0].sum() == self.free[1].sum() and (np.diff(theirs[ours.argsort()]) > 0).all()
        # With transposed or split weights, one line of an optimizer works on other tensors in each run.
        trusted = (self.a.phase[ours] == Phase.FORWARD) | (not self.stored_otherwise)
        agree = self._results_agree(ours, theirs) | in_step & trusted
        self._pair(ours[agree], theirs[agree])
        for name in (_Tokens.in_module, _Tokens.in_phase):
            self._join(name, self._results_agree)
            self._search(name, self._results_agree)
        self._pair(ours[trusted], theirs[trusted])
        self._set_aside_rewrites()
        self._search(_Tokens.in_phase, lambda ours, theirs: self._inputs_agree(ours, theirs, np.all))
        self._guess(lambda: self._join(_Tokens.in_module))
        self._search(_Tokens.any_size, lambda ours, theirs: self._inputs_agree(ours, theirs, np.all))
        self._guess(lambda: self._search(_Tokens.in_phase, partial(self._inputs_agree, combine=np.any)))
        self._guess(lambda: self._join(_Tokens.in_phase))
        return self.partner

    def _guess(self, pair_up: Callable[[], None]) -> None:
        """Keeps only those of the new pairs that the dataflow allows: beside the earlier pairs, then beside all."""
        known = self.partner.copy()
        pair_up()
        for others in (known, self.partner):
            ours = np.flatnonzero(self.partner != known)
            if not len(ours):
                return
            ours = ours[self._cross(ours, self.partner[ours], others)]
            self.free[0][ours] = self.free[1][self.partner[ours]] = True
            self.partner[ours] = -1

    def _cross(self, ours: Array, theirs: Array, partner: Array) -> Array:
        """Whether one op depends on something that the other run does only after its op, so that they are unrelated."""
        paired, inverse = np.flatnonzero(partner >= 0), np.full(self.b.op_count, -1, np.int32)
        inverse[partner[paired]] = paired
        return np.asarray(
            (_latest_before(self.a, partner, ours) > theirs) | (_latest_before(self.b, inverse, theirs) > ours)
        )

    def _set_aside_rewrites(self) -> None:
        """What is left is paired by guessing. An op whose result the other run has in another form needs no partner."""
        if not (self.free[0].any() and self.free[1].any()):
            return
        for side, block in enumerate((self.a, self.b)):
            if self.stored_otherwise:
                self.free[side][block.phase != Phase.FORWARD] = False
            ops = np.flatnonzero(self.free[side])
            made = block.first_write(ops)
            telling = (block.values.eps[made] > 0) & (block.values.numel[made] > 1)
            limit = rounding(block.path_eps[made[telling]], block.values.rms(made[telling]))
            ends = ops[telling][self.counterparts.exist(side, made[telling], limit)]
            self.free[side][ends] = False
            self.free[side][_only_feeding(block, ends, self.free[side])] = False

    def _pair(self, ours: Array, theirs: Array) -> None:
        available = self.free[0][ours] & self.free[1][theirs]
        theirs, first = np.unique(theirs[available], return_index=True)
        ours = ours[available][first]
        self.partner[ours] = theirs
        self.free[0][ours] = self.free[1][theirs] = False

    def _joined(self, name: Callable[[_Tokens], Array]) -> tuple[Array, Array]:
        ours, theirs = map(np.flatnonzero, self.free)
        if not (len(ours) and len(theirs)):
            return ours[:0], theirs[:0]
        left, right = join_in_order(name(self.tokens[0])[ours], name(self.tokens[1])[theirs])
        return ours[left], theirs[right]

    def _join(self, name: Callable[[_Tokens], Array], test: Test | None = None) -> None:
        ours, theirs = self._joined(name)
        passed = test(ours, theirs) if test else slice(None)
        self._pair(ours[passed], theirs[passed])

    def _search(self, name: Callable[[_Tokens], Array], test: Test) -> None:
        """Try the free ops with the same token, outward from where the pairs so far put the partner."""
        ours, theirs = map(np.flatnonzero, self.free)
        if not (len(ours) and len(theirs)):
            return
        wanted, offered = name(self.tokens[0])[ours] >> np.uint64(32), name(self.tokens[1])[theirs] >> np.uint64(32)
        keys = np.sort(offered << np.uint64(32) | theirs.astype(np.uint64))
        centre = np.searchsorted(keys, wanted << np.uint64(32) | self._expected_places(ours))
        low, high = (np.searchsorted(keys >> np.uint64(32), wanted, side) for side in ("left", "right"))
        candidates = keys.astype(np.uint32).astype(np.int64)
        for offset in sorted(range(-_REACH, _REACH + 1), key=lambda offset: (abs(offset), -offset)):
            places = centre + offset
            rows = np.flatnonzero((places >= low) & (places < high) & self.free[0][ours])
            rows = rows[self.free[1][candidates[places[rows]]]]
            if len(rows):
                rows = rows[test(ours[rows], candidates[places[rows]])]
                self._pair(ours[rows], candidates[places[rows]])

    def _expected_places(self, ours: Array) -> Array:
        """Just after the partner of the last paired op before each."""
        paired = np.flatnonzero(self.partner >= 0)
        return np.append(0, self.partner[paired])[np.searchsorted(paired, ours)].astype(np.uint64)

    @cached_property
    def _alike(self) -> float:
        coarsest = max(float(self.a.values.eps.max()), float(self.b.values.eps.max()))
        return min(max(_ALIKE, _ALIKE_EPS * coarsest), _MOST_ALIKE)

    def _results_agree(self, ours: Array, theirs: Array) -> Array:
        left, right = self.a.first_write(ours), self.b.first_write(theirs)
        left = np.where(left < 0, self.a.first_read(ours), left)
        right = np.where(right < 0, self.b.first_read(theirs), right)
        return self.a.values.distance(left, self.b.values, right) <= self._alike

    def _inputs_agree(self, ours: Array, theirs: Array, combine: Callable[..., Array]) -> Array:
        """Whether all or any of the first three inputs agree."""
        last = self.a.read_starts[ours + 1] - self.a.read_starts[ours] - 1
        agree = []
        for place in range(3):
            left = self.a.reads[self.a.read_starts[ours] + last.clip(max=place)]
            right = self.b.reads[self.b.read_starts[theirs] + last.clip(max=place)]
            agree.append(self.a.values.distance(left, self.b.values, right) <= self._alike)
        return np.asarray(combine(agree, axis=0) & (last >= 0))


def _only_feeding(block: Block, ends: Array, free: Array) -> Array:
    """The free ops whose results lead, within their phase, nowhere but into `ends`: the inside of a rewrite."""
    reader = spread(np.diff(block.read_starts)[: block.op_count])[0]
    maker = block.writer[block.source[block.reads[: len(reader)]]]
    counts = (maker >= 0) & free[maker] & block.computes[reader] & (block.phase[maker] == block.phase[reader])
    readers = defaultdict(list)
    for made, read in zip(maker[counts].tolist(), reader[counts].tolist(), strict=True):
        readers[made].append(read)
    inside = set(ends.tolist())
    for op in sorted(readers, reverse=True):
        if inside.issuperset(readers[op]):
            inside.add(op)
    return np.array(sorted(inside), int)


def _latest_before(block: Block, partner: Array, ops: Array) -> Array:
    """For each of these ops, the last partner of any op that it depends on, or -1."""
    count = int(ops.max()) + 1
    makers = block.writer[block.source[block.reads[: block.read_starts[count]]]].tolist()
    starts, own = block.read_starts[: count + 1].tolist(), partner.tolist()
    before, reached = [-1] * count, [-1] * (block.op_count + 1)  # the last entry answers for "no op"
    for op in range(count):
        before[op] = max((reached[maker] for maker in makers[starts[op] : starts[op + 1]]), default=-1)
        reached[op] = max(before[op], own[op])
    return np.asarray(np.array(before)[ops])


def align_ops(a: Block, b: Block, counterparts: Counterparts, stored_otherwise: bool) -> Array:
    """For each op of `a`, its partner in `b` or -1."""
    return _Aligner(a, b, counterparts, stored_otherwise).run()


def align_marks(a: Block, b: Block) -> Array:
    """For each mark of `a`, its partner in `b` or -1.

    They go by name. Those that no name pairs go by their order if that agrees, and else by the order of their rms.
    """
    partner = np.full(len(a.mark_value), -1, np.int32)
    free = np.ones(len(a.mark_value), bool), np.ones(len(b.mark_value), bool)
    (names_a, sizes_a), (names_b, sizes_b) = _mark_tokens(a, {}), _mark_tokens(b, _renamed(a, b))

    def join(ours: Array, theirs: Array, rows: Sequence[Array], limit: float = np.inf) -> None:
        left, right = join_in_order(ours[rows[0]], theirs[rows[1]])
        left, right = rows[0][left], rows[1][right]
        if limit < np.inf:
            agree = a.values.distance(a.mark_value[left], b.values, b.mark_value[right]) <= limit
            left, right = left[agree], right[agree]
        partner[left] = right
        free[0][left] = free[1][right] = False

    join(names_a, names_b, [np.flatnonzero(block.rows.column("marks", "name")) for block in (a, b)])
    # Micro-batches mark a gradient more often than one batch does.
    sums = [side & last_marks(one) & (one.mark_role == Role.GRADIENT) for side, one in zip(free, (a, b), strict=True)]
    join(names_a, names_b, [np.flatnonzero(side) for side in sums])
    join(sizes_a, sizes_b, [np.flatnonzero(side) for side in free], _MOST_ALIKE)
    left = [np.flatnonzero(side) for side in free]
    by_rms = [rows[one.values.rms(one.mark_value[rows]).argsort()] for rows, one in zip(left, (a, b), strict=True)]
    join(sizes_a, sizes_b, by_rms)
    return partner


def mark_moments(block: Block) -> Array:
    """For each mark, a hash of its step, its role and its place around the update."""
    flags = block.rows.column("marks", "flags") & int(MarkFlag.BEFORE_UPDATE | MarkFlag.AFTER_UPDATE | MarkFlag.NESTED)
    return token(block.mark_step, block.mark_role, flags)


def last_marks(block: Block) -> Array:
    """For each mark, whether it is the last of its name and moment."""
    names = token(mark_moments(block), block.mark_names, block.storage[block.mark_value] * (block.mark_names == 0))
    is_last = np.zeros(len(names), bool)
    is_last[len(names) - 1 - np.unique(names[::-1], return_index=True)[1]] = True
    return is_last


def _mark_tokens(block: Block, renamed: dict[str, str]) -> tuple[Array, Array]:
    def name_hash(text: int) -> int:
        state, of, name = (block.texts.name(text) or "").rpartition(" of ")  # as in `exp_avg of fc.weight`
        return hash(state + of + renamed.get(name, name))

    group = mark_moments(block)
    name = mapped(block.rows.column("marks", "name"), name_hash)
    # Optimizers of two kinds keep states of equal sizes that have nothing to do with each other.
    size = token(block.values.numel[block.mark_value], name * (block.mark_role == Role.STATE))
    return token(group, name), token(group, size)


def _renamed(a: Block, b: Block) -> dict[str, str]:
    """The names in `a` of the parameters and buffers of `b`, if a refactoring changed any.

    One inserted layer renumbers a `Sequential`, so then even an equal name is not trusted: contents and order are.
    """
    (names_a, ours), (names_b, theirs) = _model_tensors(a), _model_tensors(b)
    if set(names_a) == set(names_b):
        return {}
    sizes = a.values.numel[ours], b.values.numel[theirs]
    contents = a.values.fingerprint(ours), b.values.fingerprint(theirs)
    bags = a.values.bags(ours), b.values.bags(theirs)
    ranges = [token(bag.low.view(np.uint64), bag.high.view(np.uint64)) for bag in bags]  # these outlast a transpose
    renamed: dict[str, str] = {}
    for tokens in (contents, ranges, sizes):
        taken = set(renamed.values())
        for left, right in zip(*join_in_order(token(sizes[0], tokens[0]), token(sizes[1], tokens[1])), strict=True):
            if names_a[left] not in taken:
                renamed.setdefault(names_b[right], names_a[left])
    return renamed


def _model_tensors(block: Block) -> tuple[list[str], Array]:
    marks = np.flatnonzero((block.mark_role == Role.PARAMETER) | (block.mark_role == Role.BUFFER))
    names = block.rows.column("marks", "name")[marks]
    first = np.sort(np.unique(names, return_index=True)[1])
    return [block.texts.name(name) or "" for name in names[first].tolist()], block.mark_value[marks[first]]
