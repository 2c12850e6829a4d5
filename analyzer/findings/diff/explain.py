"""Turns a confirmed suspect into the ops, numbers and words of an answer."""

from dataclasses import replace

import numpy as np

from analyzer.findings.diff import blame, elements
from analyzer.findings.diff.answer import Change, Contrast, Parting, Reason
from analyzer.findings.diff.arguments import changes
from analyzer.findings.diff.judge import Suspect
from analyzer.findings.diff.operators import Trait, traits_of
from analyzer.findings.diff.pairing import Pairing, PairKind, Side
from analyzer.reading.arrays import starts_of
from analyzer.reading.model import Op, PhaseName, Value
from analyzer.words import contents, counted, form, op_at
from recorder.tracefile.schema import Phase, Role


class Explainer:
    def __init__(self, pairing: Pairing, suspect: Suspect) -> None:
        self.pairing, self.suspect, self.pair = pairing, suspect, suspect.pair
        self.a, self.b = pairing.blocks
        self.traces = self.a.rows.trace, self.b.rows.trace
        self.nodes = int(pairing.nodes[0][self.pair]), int(pairing.nodes[1][self.pair])
        self.is_mark = pairing.kind[self.pair] == PairKind.MARK
        self.ops: blame.OpPair = (None, None) if self.is_mark else (self.a.op(self.nodes[0]), self.b.op(self.nodes[1]))

    def explain(self) -> Parting:
        return self._at_op() if self.suspect.link is None else self._at_input(self.suspect.link)

    def _parting(self, reason: Reason, ops: blame.OpPair, explanation: str, values: Contrast | None) -> Parting:
        named = [op for op in ops if op]
        if not named:
            step = self.a.mark(self.nodes[0]).step
            return Parting(step, "input", reason, None, None, explanation, values=values, rank=self.traces[0].rank)
        shift = self.a.rows.numbers[0] - self.b.rows.numbers[0]
        order = ("forward", "backward", "optimizer")
        step, place = min((op.step + shift * (op is ops[1]), order.index(op.phase)) for op in named)
        phase: PhaseName = "input" if reason == "input" else next(op.phase for op in named if op.phase == order[place])
        return Parting(step, phase, reason, *ops, explanation, values=values, rank=self.traces[0].rank)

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
        only_in_result = not pairing.loud[link] and self.suspect.reason == "structure"
        if only_in_result and self.ops[0] and (result := self._result()):
            values = replace(result, label=f"the result of {op_at(self.ops[0])}")
        read = self.a.value(int(pairing.inputs.a[link])), self.b.value(int(pairing.inputs.b[link]))
        passages = blame.passage(self.traces[0], read[0]), blame.passage(self.traces[1], read[1])
        if not (pairing.wired[link] or pairing.given[link]):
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
        return self._parting("input", ops, explanation, values)

    def _at_stretches(self, link: int, values: Contrast, passages: tuple[list[Op], list[Op]]) -> Parting:
        inputs = self.pairing.inputs
        ours = blame.Stretch(self.pairing, 0, int(inputs.a[link]))
        theirs = blame.Stretch(self.pairing, 1, int(inputs.b[link]))
        if given := blame.other_given(ours, theirs):
            (left, reader_a), (right, reader_b) = given
            distance = self.a.values.distance(np.array([left]), self.b.values, np.array([right]))
            values = self._contrast("the input", left, right, float(distance[0]))
            explanation = f"`{values.a and values.a.name}` comes from outside the recording and differs"
            return self._parting("input", (self.a.op(reader_a), self.b.op(reader_b)), explanation, values)
        left_op, right_op = blame.first_unlike(ours, theirs, min(self.suspect.allowed, inputs.distance[link] / 4))
        ops = None if left_op is None else self.a.op(left_op), None if right_op is None else self.b.op(right_op)
        if ops != (None, None):
            return self._with_cut_gradient(self._unlike_ops(ops, values))
        if self.is_mark:
            writers = [
                int(block.writer[block.source[side[link]]]) for block, side in ((self.a, inputs.a), (self.b, inputs.b))
            ]
            ops = self.a.op(writers[0]) if writers[0] >= 0 else None, self.b.op(writers[1]) if writers[1] >= 0 else None
            return self._parting("structure", ops, f"{values.label} is made by another op", values)
        return self._parting("structure", self.ops, f"{values.label} is another value in each run", values)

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
