"""The pair at which a suspect was seen, and the pieces that every answer about it is made of."""

from dataclasses import replace

from analyzer.findings.diff import blame, elements
from analyzer.findings.diff.answer import Change, Contrast, Parting, Reason
from analyzer.findings.diff.judge import Judge, Suspect
from analyzer.findings.diff.pairing import PairKind, Side
from analyzer.reading.model import Mark, PhaseName
from analyzer.words import op_at
from recorder.tracefile.schema import Role

TRANSPOSE_REMEDY = "look for a missing or an extra transpose, or a reshape in the place of one"


def subject_of(mark: Mark) -> str:
    if mark.role in (Role.ROOT, Role.RESULT):
        return "the loss" if mark.role == Role.ROOT else "the step's result"
    return f"the gradient of `{mark.name}`" if mark.role == Role.GRADIENT else f"`{mark.name}`"


class Scene:
    def __init__(self, judge: Judge, suspect: Suspect) -> None:
        self.judge, pairing = judge, judge.pairing
        self.pairing, self.suspect, self.pair = pairing, suspect, suspect.pair
        self.a, self.b = pairing.blocks
        self.traces = self.a.rows.trace, self.b.rows.trace
        self.nodes = int(pairing.nodes[0][self.pair]), int(pairing.nodes[1][self.pair])
        self.is_mark = bool(pairing.is_mark[self.pair])
        self.ops: blame.OpPair = (None, None) if self.is_mark else (self.a.op(self.nodes[0]), self.b.op(self.nodes[1]))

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

    def _subject(self, link: int) -> str:
        """What the two values are to their reader."""
        if self.is_mark:
            return subject_of(self.a.mark(self.nodes[0]))
        if self.pairing.kind[self.pair] == PairKind.END or self.ops[0] is None:
            return "the result"
        return f"input {link - self.pairing.inputs.starts[self.pair]} of {op_at(self.ops[0])}"

    def _other_arguments(self, ops: blame.OpPair, changed: tuple[Change, ...], values: Contrast | None) -> Parting:
        names = " and ".join(f"`{change.name}`" for change in changed)
        explanation = f"the argument {names} differs" if len(changed) == 1 else f"the arguments {names} differ"
        return replace(self._parting("argument", ops, explanation, values), arguments=changed)

    def _unlike_ops(self, ops: blame.OpPair, values: Contrast) -> Parting:
        a, b = (op and f"`{op.operator.short_name}`" for op in ops)
        if a and b:
            explanation = f"a runs {a} where b runs {b}" if a != b else f"{a} is given other operands"
        else:
            explanation = f"only {'a' if a else 'b'} runs {a or b}, and it changes {values.label}"
        return self._parting("structure", ops, explanation, values)
