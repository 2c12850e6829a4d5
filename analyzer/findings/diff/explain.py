"""Turns a confirmed suspect into the ops, numbers and words of an answer."""

import math
from dataclasses import replace

import numpy as np

from analyzer.findings.diff import attention, blame, elements
from analyzer.findings.diff.agreement import Firsts, Stretch, first_after_agreement, run_the_same_ops
from analyzer.findings.diff.answer import Change, Contrast, Parting, Reason
from analyzer.findings.diff.arguments import changes, is_spelling
from analyzer.findings.diff.judge import Judge, Suspect
from analyzer.findings.diff.operators import Trait, traits_of
from analyzer.findings.diff.pairing import PairKind, Side
from analyzer.reading.arrays import starts_of
from analyzer.reading.model import Op, PhaseName, Value
from analyzer.words import contents, counted, form, op_at
from recorder.tracefile.schema import Phase, Role

_TRANSPOSE = "look for a missing or an extra transpose, or a reshape in the place of one"
_FILL = "fill the tensor before it is read, or make it with `torch.zeros`"
_ALIKE = "record both runs from their first token or batch on, or give them inputs of one size"
_NO_AGREEMENT = "the runs work on tensors of other sizes, and the traces hold no parts that add up to the same"


class Explainer:
    def __init__(self, judge: Judge, suspect: Suspect) -> None:
        self.judge, pairing = judge, judge.pairing
        self.pairing, self.suspect, self.pair = pairing, suspect, suspect.pair
        self.a, self.b = pairing.blocks
        self.traces = self.a.rows.trace, self.b.rows.trace
        self.nodes = int(pairing.nodes[0][self.pair]), int(pairing.nodes[1][self.pair])
        self.is_mark = bool(pairing.is_mark[self.pair])
        self.ops: blame.OpPair = (None, None) if self.is_mark else (self.a.op(self.nodes[0]), self.b.op(self.nodes[1]))

    def explain(self) -> Parting:
        if self.suspect.far is not None:
            return self._lost_digits(self.suspect.far)
        return self._at_op() if self.suspect.link is None else self._at_input(self.suspect.link)

    def _parting(self, reason: Reason, ops: blame.OpPair, explanation: str, values: Contrast | None) -> Parting:
        named = [op for op in ops if op]
        if not named:
            step, where = self._moment(reason)
            return Parting(step, where, reason, None, None, explanation, values=values, rank=self.traces[0].rank)
        shift = self.a.rows.numbers[0] - self.b.rows.numbers[0]
        order = ("forward", "backward", "optimizer")
        step, place = min((op.step + shift * (op is ops[1]), order.index(op.phase)) for op in named)
        phase: PhaseName = "input" if reason == "input" else next(op.phase for op in named if op.phase == order[place])
        return Parting(step, phase, reason, *ops, explanation, values=values, rank=self.traces[0].rank)

    def _moment(self, reason: Reason) -> tuple[int, PhaseName]:
        """When the difference was seen, for an answer that names no op."""
        if self.ops[0]:
            return self.ops[0].step, self.ops[0].phase
        writer = int(self.a.writer[self.a.source[self.a.reads_of(self.nodes[0])[0]]])
        return self.a.mark(self.nodes[0]).step, "input" if reason == "input" or writer < 0 else self.a.op(writer).phase

    def _lost_digits(self, far: int) -> Parting:
        pairing, suspect, inputs = self.pairing, self.suspect, self.pairing.inputs
        ending = Explainer(self.judge, Suspect(int(inputs.pair[far]), "precision"))._subject(far)
        explanation = f"rounding alone makes {ending} differ by {min(inputs.distance[far], 2):.2g} of its rms"
        if suspect.link is not None:
            parting = self._at_input(suspect.link)
            return replace(parting, reason="precision", explanation=explanation)
        result, evidence = self._result(), []
        if result and result.a and result.b and result.a.dtype != result.b.dtype:
            evidence.append(f"a computes it in {result.a.dtype} and b in {result.b.dtype}")
        if (pair := suspect.magnifier) is not None:
            before, after = (side.distance[side.rows(pair)].max(initial=0) for side in (inputs, pairing.outputs))
            op = op_at(self.a.op(int(pairing.nodes[0][pair])))
            evidence.append(f"the distance grows most across {op}: from {before:.2g} to {after:.2g}")
        return replace(self._parting("precision", self.ops, explanation, result), evidence=tuple(evidence))

    def _contrast(self, label: str, ours: int, theirs: int, distance: float) -> Contrast:
        a, b = self.a.value(ours), self.b.value(theirs)
        tensors = elements.load_both(self.traces, a, b)
        compared = elements.compare_elements(tensors) if tensors else None
        return Contrast(
            label, a, b, distance, self.suspect.allowed if 0 < self.suspect.allowed < distance else None, compared
        )

    def _contrast_of(self, label: str, side: Side, row: int) -> Contrast:
        return self._contrast(label, int(side.a[row]), int(side.b[row]), float(side.distance[row]))

    def _result(self) -> Contrast | None:
        outputs = self.pairing.outputs
        rows = outputs.rows(self.pair)
        row = next((row for row in rows if outputs.distance[row] > self.suspect.allowed), rows[0] if rows else None)
        return None if row is None else self._contrast_of("the result", outputs, row)

    def _at_op(self) -> Parting:
        result, suspect = self._result(), self.suspect
        if suspect.reason == "argument":
            return self._other_arguments(self.ops, suspect.arguments, result)
        if suspect.reason == "rng":
            return self._other_draws(result)
        if self.ops[0] and "collective" in self.ops[0].operator.traits:
            return self._received(self.ops, result)
        if self.a.values.unwritten[self.a.reads_of(self.nodes[0])].any():
            explanation = "it reads memory that no recorded op has written"
            return replace(self._parting("input", self.ops, explanation, result), remedy=_FILL)
        links = self.pairing.inputs.rows(self.pair)
        error = max((float(self.pairing.input_error[link]) for link in links), default=0.0)
        return self._parting(*self._other_result(result, error), result)

    def _received(self, ops: blame.OpPair, values: Contrast | None) -> Parting:
        parting = self._parting("structure", ops, "what it received from other ranks differs", values)
        return replace(parting, reason="input")

    def _other_result(self, result: Contrast | None, error: float) -> tuple[Reason, blame.OpPair, str]:
        if result and result.a and result.b:
            a, b = result.a, result.b
            if a.layout.numel != b.layout.numel:
                return "rounding" if error else "kernel", self.ops, f"the result is {form(a)} in a and {form(b)} in b"
            if limits := _out_of_range(a, b):
                return "kernel", self.ops, limits
            if a.dtype != b.dtype and (self.suspect.reason == "rounding" or not self.pairing.tolerance.derived):
                return "rounding", self.ops, f"a computes it in {a.dtype} and b in {b.dtype}"
        if not error:
            return "kernel", self.ops, "equal inputs and arguments gave another result"
        if self.suspect.reason == "kernel" and self.pairing.tolerance.derived:
            return "kernel", self.ops, f"inputs that agree to {error:.2g} gave results that are much further apart"
        return "rounding", self.ops, f"its inputs already differ by {error:.2g}"

    def _other_arguments(self, ops: blame.OpPair, changed: tuple[Change, ...], values: Contrast | None) -> Parting:
        names = " and ".join(f"`{change.name}`" for change in changed)
        explanation = f"the argument {names} differs" if len(changed) == 1 else f"the arguments {names} differ"
        return replace(self._parting("argument", ops, explanation, values), arguments=changed)

    def _other_draws(self, result: Contrast | None) -> Parting:
        states = [int(side.generators[op]) for side, op in zip(self.pairing.arguments, self.nodes, strict=True)]
        if states[0] == states[1]:
            why = "the same generator state gives other numbers in another dtype, memory format or device"
            return self._parting("rng", self.ops, why, result)
        evidence = []
        for side, name in enumerate("ab"):
            random = self.pairing.unpaired[side] & (self.pairing.arguments[side].generators != 0)
            if len(extra := np.flatnonzero(random[: self.nodes[side]])):
                op = self.pairing.blocks[side].op(int(extra[-1]))
                evidence.append(f"only {name} drew numbers before it, in {op_at(op)}")
        parting = self._parting("rng", self.ops, "the random generator was in another state", result)
        return replace(parting, evidence=tuple(evidence))

    def _subject(self, link: int) -> str:
        """What the two values are to their reader."""
        if self.is_mark:
            mark = self.a.mark(self.nodes[0])
            if mark.role in (Role.ROOT, Role.RESULT):
                return "the loss" if mark.role == Role.ROOT else "the step's result"
            return f"the gradient of `{mark.name}`" if mark.role == Role.GRADIENT else f"`{mark.name}`"
        if self.pairing.kind[self.pair] == PairKind.END or self.ops[0] is None:
            return "the result"
        return f"input {link - self.pairing.inputs.starts[self.pair]} of {op_at(self.ops[0])}"

    def _at_input(self, link: int) -> Parting:
        pairing = self.pairing
        values = self._contrast_of(self._subject(link), pairing.inputs, link)
        if self.pair in pairing.parts:
            values = replace(values, label=f"{values.label} (all its parts, in any order)")
        only_in_result = not pairing.loud[link] and self.suspect.reason == "structure"
        if only_in_result and self.ops[0] and (result := self._result()):
            values = replace(result, label=f"the result of {op_at(self.ops[0])}")
        read = self.a.value(int(pairing.inputs.a[link])), self.b.value(int(pairing.inputs.b[link]))
        passages = blame.passage(self.traces[0], read[0]), blame.passage(self.traces[1], read[1])
        if self.pair in pairing.parts or not (pairing.wired[link] or pairing.given[link]):
            return self._at_stretches(link, values, passages)
        starts = [ops[0].inputs[0] if ops else value for ops, value in zip(passages, read, strict=True)]
        same_start = pairing.wired[link] or _same_contents(*starts)
        if same_start and (views := blame.other_views(*passages, read)) != (None, None):
            return self._at_views(views, values)
        casts = [next((op for op in ops if _narrows(op)), None) for ops in passages]
        if same_start and only_in_result:
            return self._at_op()  # the views are the same after all
        if same_start and any(casts) and read[0] and read[1]:
            limits = _out_of_range(read[0], read[1])
            rounded = (f"{name} rounds it to {op.outputs[0].dtype}" for name, op in zip("ab", casts, strict=True) if op)
            explanation = limits or " and ".join(rounded)
            return self._parting("kernel" if limits else "rounding", (casts[0], casts[1]), explanation, values)
        return self._from_outside(link, values, starts)

    def _at_views(self, views: blame.OpPair, values: Contrast) -> Parting:
        a, b = views
        if a and b and a.name == b.name:
            if changed := changes(a.arguments, b.arguments):
                return self._other_arguments(views, changed, values)
            return self._parting("structure", views, "the runs go on with other pieces of its result", values)
        return self._unlike_ops(views, values)

    def _from_outside(self, link: int, values: Contrast, starts: list[Value | None]) -> Parting:
        inputs = self.pairing.inputs
        roots = int(self.a.root[inputs.a[link]]), int(self.b.root[inputs.b[link]])
        if self.pairing.altered[link]:
            distance = self.a.values.distance(np.array(roots[:1]), self.b.values, np.array(roots[1:]))
            values = self._contrast(values.label, *roots, float(distance[0]))
        name = next((f"`{value.name}`" for value in (*starts, values.a, values.b) if value and value.name), None)
        subject = name or (values.label if self.is_mark else f"input {link - inputs.starts[self.pair]}")
        if self.pairing.wired[link]:
            a, b = (int(one.writer[one.source[root]]) for one, root in zip((self.a, self.b), roots, strict=True))
            if "collective" in self.a.op(a).operator.traits:
                return self._received((self.a.op(a), self.b.op(b)), values)
            explanation = f"{subject} changed with no recorded op, as by a write through NumPy"
        elif self.a.is_outside(roots[0]) or self.b.is_outside(roots[1]):
            explanation = f"{subject} comes from outside the recording and differs"
        else:
            explanation = f"{subject} already differs when the step begins"
        ops = (self.a.first_reader(roots[0]), self.b.first_reader(roots[1])) if self.is_mark else self.ops
        if self.pairing.given[link] and self.pairing.is_rearranged(link):
            explanation = f"{subject} comes from outside the recording with the same numbers in another order"
            return replace(self._parting("input", ops, explanation, values), remedy=_TRANSPOSE)
        return self._parting("input", ops, explanation, values)

    def _stretches(self, link: int, distance: float) -> tuple[Stretch, Stretch]:
        inputs, parts = self.pairing.inputs, self.pairing.parts.get(self.pair)
        ends = [int(inputs.a[link])], [int(inputs.b[link])]
        if parts:
            ends = self.a.mark_value[parts.marks[0]].tolist(), self.b.mark_value[parts.marks[1]].tolist()
        limit = min(self.judge.noise(link), distance / 4)
        return Stretch(self.judge, 0, ends[0], limit), Stretch(self.judge, 1, ends[1], limit)

    def _at_stretches(self, link: int, values: Contrast, passages: tuple[list[Op], list[Op]]) -> Parting:
        ours, theirs = self._stretches(link, values.distance or 0.0)
        if given := blame.other_given(ours, theirs):
            (left, reader_a), (right, reader_b) = given
            distance = self.a.values.distance(np.array([left]), self.b.values, np.array([right]))
            values = self._contrast("the input", left, right, float(distance[0]))
            explanation = f"`{values.a and values.a.name}` comes from outside the recording and differs"
            return self._parting("input", (self.a.op(reader_a), self.b.op(reader_b)), explanation, values)
        firsts = first_after_agreement(ours, theirs)
        if self.suspect.reason == "rounding":
            return self._computed_otherwise(link, firsts, values)
        if firsts is None:
            explanation = f"{values.label} differs, but what leads to it cannot be compared"
            return replace(
                self._parting("structure", (None, None), explanation, values), evidence=(_NO_AGREEMENT,), remedy=_ALIKE
            )
        if firsts != (None, None):
            return self._with_cut_gradient(self._after_agreement((ours, theirs), firsts, values))
        if any(passages) and (self.pairing.is_rearranged(link) or not self.pairing.loud[link]):
            views = [blame.last_own_view(ops) for ops in passages]
            explanation = f"{self._subject(link)} has the same numbers in another order"
            return replace(self._parting("structure", (views[0], views[1]), explanation, values), remedy=_TRANSPOSE)
        if self.is_mark:
            return self._parting("structure", self._writers(link), f"{values.label} is made by another op", values)
        return self._parting("structure", self.ops, f"{values.label} is another value in each run", values)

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

    def _after_agreement(self, stretches: tuple[Stretch, Stretch], firsts: Firsts, values: Contrast) -> Parting:
        a, b = (None if op is None else one.block.op(op) for one, op in zip(stretches, firsts, strict=True))
        parting = self._unlike_ops((a, b), values)
        if a and b and firsts[0] is not None and firsts[1] is not None and a.operator.key == b.operator.key:
            outside = [one.differing_reads(op) for one, op in zip(stretches, firsts, strict=True) if op is not None]
            if stretches[0].size(firsts[0]) != stretches[1].size(firsts[1]):
                explanation = (
                    f"the runs call `{a.operator.short_name}` on other parts, whose results do not add up alike"
                )
                parting = replace(parting, explanation=explanation)
            elif changed := tuple(change for change in changes(a.arguments, b.arguments) if not is_spelling(change)):
                return self._other_arguments((a, b), changed, values)
            if all(outside) and run_the_same_ops(*stretches):
                read = self._contrast("the input", outside[0][0], outside[1][0], math.inf)
                if self.a.source[outside[0][0]] < 0 and self.b.source[outside[1][0]] < 0:
                    return self._parting(
                        "input", (a, b), "its input comes from outside the recording and differs", read
                    )
        ours, theirs = (one.unchecked(op) for one, op in zip(stretches, firsts, strict=True))
        rewritten = tuple(map(self.a.op, ours)), tuple(map(self.b.op, theirs))
        if a and (found := attention.misfit(a, rewritten[1])):
            return replace(parting, b=found[0], explanation=f"in b, {found[1]}")
        if b and (found := attention.misfit(b, rewritten[0])):
            return replace(parting, a=found[0], explanation=f"in a, {found[1]}")
        return replace(parting, rewritten=rewritten)

    def _unlike_ops(self, ops: blame.OpPair, values: Contrast) -> Parting:
        a, b = (op and f"`{op.operator.short_name}`" for op in ops)
        if a and b:
            explanation = f"a runs {a} where b runs {b}" if a != b else f"{a} is given other operands"
        else:
            explanation = f"only {'a' if a else 'b'} runs {a or b}, and it changes {values.label}"
        return self._parting("structure", ops, explanation, values)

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


def _same_contents(a: Value | None, b: Value | None) -> bool:
    if a is None or b is None or a.layout.numel != b.layout.numel:
        return False
    return not (a.summary and b.summary) or a.summary.fingerprint == b.summary.fingerprint


def _narrows(op: Op) -> bool:
    is_copy = bool(traits_of(op.operator) & Trait.DUPLICATES and op.outputs)
    return is_copy and op.outputs[0].layout.itemsize < op.inputs[0].layout.itemsize


def _out_of_range(a: Value, b: Value) -> str | None:
    """Says so if one run overflowed or underflowed where the other did not."""
    if a.summary is None or b.summary is None:
        return None
    counts = [(summary.nan, summary.pos_inf, summary.neg_inf) for summary in (a.summary, b.summary)]
    if counts[0] != counts[1]:
        name, value = ("a", a) if sum(counts[0]) > sum(counts[1]) else ("b", b)
        return f"it is not finite in {name}, in {value.dtype}: {contents(value)}"
    for name, value, other in (("a", a, b), ("b", b, a)):
        narrower = value.layout.itemsize < other.layout.itemsize
        if narrower and value.summary and other.summary and value.summary.rms == 0 < other.summary.rms:
            return f"in {name}, {counted(value.layout.numel, 'element')} underflowed to 0 in {value.dtype}"
    return None
