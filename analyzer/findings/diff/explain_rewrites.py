"""Words a difference that comes out of ops which the runs do not share."""

from dataclasses import replace

import numpy as np

from analyzer.findings.diff import attention, blame
from analyzer.findings.diff.agreement import Firsts, Stretch, first_after_agreement, run_the_same_ops
from analyzer.findings.diff.answer import Contrast, Parting
from analyzer.findings.diff.arguments import changes, is_spelling
from analyzer.findings.diff.pairing import PairKind
from analyzer.findings.diff.scene import TRANSPOSE_REMEDY, Scene
from analyzer.reading.arrays import starts_of
from analyzer.reading.model import Op
from analyzer.words import form, op_at
from recorder.tracefile.schema import Phase

_NO_AGREEMENT = "the runs work on tensors of other sizes, and the traces hold no parts that add up to the same"
_RECORD_ALL_PARTS = "record both runs from their first token or batch on, or give them inputs of one size"
_Stretches = tuple[Stretch, Stretch]


class RewriteExplainer(Scene):
    def at_input(self, link: int, values: Contrast, passages: tuple[list[Op], list[Op]]) -> Parting:
        stretches = self._stretches(link, values.distance or 0.0)
        if given := blame.other_given(*stretches):
            return self._other_given(*given)
        firsts = first_after_agreement(*stretches)
        if self.suspect.reason == "rounding":
            return self._computed_otherwise(link, firsts, values)
        if firsts is None:
            explanation = f"{values.label} differs, but what leads to it cannot be compared"
            parting = self._parting("structure", (None, None), explanation, values)
            return replace(parting, evidence=(_NO_AGREEMENT,), remedy=_RECORD_ALL_PARTS)
        if firsts != (None, None):
            return self._with_cut_gradient(self._after_agreement(stretches, firsts, values))
        if any(passages) and (self.pairing.is_rearranged(link) or not self.pairing.loud[link]):
            views = blame.last_own_view(passages[0]), blame.last_own_view(passages[1])
            explanation = f"{self._subject(link)} has the same numbers in another order"
            return replace(self._parting("structure", views, explanation, values), remedy=TRANSPOSE_REMEDY)
        if self.is_mark:
            return self._parting("structure", self._writers(link), f"{values.label} is made by another op", values)
        return self._parting("structure", self.ops, f"{values.label} is another value in each run", values)

    def past_reordering(self, link: int) -> Parting | None:
        """The runs hold numbers in other orders, up to `link`. An op that ignores order may still part them."""
        values = self._contrast_of(self._subject(link), self.pairing.inputs, link)
        ours, theirs = stretches = self._stretches(link, values.distance or 0.0, any_order=True)
        a, b = firsts = first_after_agreement(ours, theirs) or (None, None)
        if firsts == (None, None):
            return None
        parting = self._after_agreement(stretches, firsts, values)
        is_unlike = a is None or b is None or ours.kind(a) != theirs.kind(b)
        ignore_order = all("pointwise" in op.operator.traits for op in (parting.a, parting.b) if op)
        if not (parting.reason == "argument" or (is_unlike and ignore_order)):
            return None
        return replace(parting, evidence=("before it, the runs have the same numbers in other orders",))

    def _stretches(self, link: int, distance: float, *, any_order: bool = False) -> _Stretches:
        inputs, parts = self.pairing.inputs, self.pairing.parts.get(self.pair)
        ends = [int(inputs.a[link])], [int(inputs.b[link])]
        if parts:
            ends = self.a.mark_value[parts.marks[0]].tolist(), self.b.mark_value[parts.marks[1]].tolist()
        limit = min(self.judge.noise(link), distance / 4)
        return Stretch(self.judge, 0, ends[0], limit, any_order), Stretch(self.judge, 1, ends[1], limit, any_order)

    def _other_given(self, ours: tuple[int, int], theirs: tuple[int, int]) -> Parting:
        (left, reader_a), (right, reader_b) = ours, theirs
        values = self._input_contrast(left, right)
        explanation = f"`{values.a and values.a.name}` comes from outside the recording and differs"
        return self._parting("input", (self.a.op(reader_a), self.b.op(reader_b)), explanation, values)

    def _input_contrast(self, ours: int, theirs: int) -> Contrast:
        distance = self.a.values.distance(np.array([ours]), self.b.values, np.array([theirs]))
        return self._contrast("the input", ours, theirs, float(distance[0]))

    def _after_agreement(self, stretches: _Stretches, firsts: Firsts, values: Contrast) -> Parting:
        (ours, theirs), (left, right) = stretches, firsts
        rewritten = tuple(map(self.a.op, ours.unchecked(left))), tuple(map(self.b.op, theirs.unchecked(right)))
        a, b = (next(iter(ops), None) for ops in rewritten)
        parting = replace(self._unlike_ops((a, b), values), rewritten=rewritten)
        if left is not None and right is not None and ours.kind(left) == theirs.kind(right):
            return self._at_like_ops(parting, stretches, (left, right))
        if a and (found := attention.misfit(a, rewritten[1])):
            return replace(parting, b=found[0], explanation=f"in b, {found[1]}", rewritten=((), ()))
        if b and (found := attention.misfit(b, rewritten[0])):
            return replace(parting, a=found[0], explanation=f"in a, {found[1]}", rewritten=((), ()))
        return parting

    def _at_like_ops(self, parting: Parting, stretches: _Stretches, ops: tuple[int, int]) -> Parting:
        ours, theirs = stretches
        a, b = self.a.op(ops[0]), self.b.op(ops[1])
        left, right = ours.differing_reads(ops[0]), theirs.differing_reads(ops[1])
        if left and right and max(self.a.source[left[0]], self.b.source[right[0]]) < 0 and run_the_same_ops(*stretches):
            explanation = "its input comes from outside the recording and differs"
            return self._parting("input", (a, b), explanation, self._input_contrast(left[0], right[0]))
        if ours.size(ops[0]) != theirs.size(ops[1]):
            sizes = f"{form(a.outputs[0])} in a and {form(b.outputs[0])} in b"
            explanation = f"the runs stop agreeing, even part by part, at `{a.operator.short_name}`: {sizes}"
            return replace(parting, explanation=explanation)
        if changed := tuple(change for change in changes(a.arguments, b.arguments) if not is_spelling(change)):
            return self._other_arguments((a, b), changed, parting.values)
        return parting

    def _computed_otherwise(self, link: int, firsts: Firsts | None, values: Contrast) -> Parting:
        """Other bits after a harmless rewrite."""
        if firsts is None or firsts == (None, None):
            a, b = self._writers(link)
        else:
            a, b = (None if op is None else block.op(op) for block, op in zip((self.a, self.b), firsts, strict=True))
        return self._parting("structure", (a, b), f"the runs compute {values.label} in other ways", values)

    def _writers(self, link: int) -> blame.OpPair:
        inputs = self.pairing.inputs
        a, b = (int(block.writer[block.source[side[link]]]) for block, side in ((self.a, inputs.a), (self.b, inputs.b)))
        return self.a.op(a) if a >= 0 else None, self.b.op(b) if b >= 0 else None

    def _with_cut_gradient(self, parting: Parting) -> Parting:
        """If backward differs, adds the step's first forward op with an input that requires grad in one run only."""
        pairing = self.pairing
        pairs = np.flatnonzero(pairing.kind[: self.pair] == PairKind.OP)
        ours = pairing.nodes[0][pairs]
        step = self.a.rows.numbers.index(parting.step)
        pairs = pairs[(self.a.phase[ours] == Phase.FORWARD) & (self.a.op_step[ours] == step)]
        counts = [
            np.diff(starts_of(block.read_needs_grad)[block.read_starts[: block.op_count + 1]])[nodes[pairs]]
            for block, nodes in zip(pairing.blocks, pairing.nodes, strict=True)
        ]
        cut = np.flatnonzero(counts[0] != counts[1])
        if parting.phase != "backward" or not len(cut):
            return parting
        side = int(counts[0][cut[0]] > counts[1][cut[0]])  # the run that lacks the gradient
        block, node = pairing.blocks[side], int(pairing.nodes[side][pairs[cut[0]]])
        reader = block.op(node)
        needs_grad = block.read_needs_grad[block.read_starts[node] : block.read_starts[node + 1]]
        inputs = (
            block.value(value) for value, needs in zip(block.reads_of(node), needs_grad, strict=True) if not needs
        )
        detach = next(filter(None, (blame.user_detach(block, reader, value) for value in inputs)), None)
        cause = f"after {op_at(detach)}" if detach else "look for `no_grad` or a frozen parameter"
        evidence = f"in {'ab'[side]}, an input of {op_at(reader)} does not require grad: {cause}"
        parting = replace(parting, evidence=(evidence,))
        return replace(parting, b=parting.b or detach) if side else replace(parting, a=parting.a or detach)
