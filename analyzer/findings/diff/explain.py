"""Turns a confirmed suspect into the ops, numbers and words of an answer."""

from dataclasses import replace

import numpy as np

from analyzer.findings.diff import blame
from analyzer.findings.diff.answer import Contrast, Parting, Reason
from analyzer.findings.diff.arguments import changes
from analyzer.findings.diff.explain_rewrites import RewriteExplainer
from analyzer.findings.diff.judge import Suspect
from analyzer.findings.diff.operators import Trait, traits_of
from analyzer.findings.diff.scene import TRANSPOSE_REMEDY, Scene
from analyzer.reading.model import Op, Value
from analyzer.words import contents, counted, form, op_at

_FILL = "fill the tensor before it is read, or make it with `torch.zeros`"


class Explainer(Scene):
    def explain(self) -> Parting:
        if self.suspect.far is not None:
            return self._lost_digits(self.suspect.far)
        if self.suspect.link is None:
            return self._at_op()
        return self._past_reordering(self.suspect.link) or self._at_input(self.suspect.link)

    def _past_reordering(self, link: int) -> Parting | None:
        end = self.judge.confirmed_at.get(self.pair)
        if end is None or end == link or not self.pairing.is_rearranged(link):
            return None
        later = Suspect(int(self.pairing.inputs.pair[end]), "structure", end)
        return RewriteExplainer(self.judge, later).past_reordering(end)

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
            return RewriteExplainer(self.judge, self.suspect).at_input(link, values, passages)
        starts = [ops[0].inputs[0] if ops else value for ops, value in zip(passages, read, strict=True)]
        same_start = pairing.wired[link] or _same_contents(*starts)
        if same_start and (views := blame.other_views(*passages, read)) != (None, None):
            return self._at_views(views, values, starts)
        casts = [next((op for op in ops if _narrows(op)), None) for ops in passages]
        if same_start and only_in_result:
            return self._at_op()  # the views are the same after all
        if same_start and any(casts) and read[0] and read[1]:
            limits = _out_of_range(read[0], read[1])
            rounded = (f"{name} rounds it to {op.outputs[0].dtype}" for name, op in zip("ab", casts, strict=True) if op)
            explanation = limits or " and ".join(rounded)
            return self._parting("kernel" if limits else "rounding", (casts[0], casts[1]), explanation, values)
        return self._from_outside(link, values, starts)

    def _at_views(self, views: blame.OpPair, values: Contrast, starts: list[Value | None]) -> Parting:
        a, b = views
        if a and b and a.name == b.name:
            if changed := changes(a.arguments, b.arguments):
                return self._other_arguments(views, changed, values)
            return self._parting("structure", views, "the runs go on with other pieces of its result", values)
        parting, only, side = self._unlike_ops(views, values), None if a and b else a or b, int(a is None)
        name = getattr(starts[side], "name", None)
        if not (only and only.operator.facts.view == "permute"):
            return parting
        if name:
            explanation = f"both runs store `{name}` alike, but only {'ab'[side]} reads it transposed"
            parting = replace(parting, explanation=explanation)
        return replace(parting, remedy=TRANSPOSE_REMEDY)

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
            return replace(self._parting("input", ops, explanation, values), remedy=TRANSPOSE_REMEDY)
        return self._parting("input", ops, explanation, values)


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
