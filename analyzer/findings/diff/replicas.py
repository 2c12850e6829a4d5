"""Compares two ranks of one run. Their batches differ by design, so only their parameters must agree."""

from dataclasses import replace

import numpy as np

from analyzer.findings.diff import growth, steps
from analyzer.findings.diff.align import align_marks
from analyzer.findings.diff.answer import Contrast, Diff, Parting, StepDistance
from analyzer.findings.diff.arguments import changes
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.tolerance import Tolerance
from analyzer.reading.arrays import Array, factorize
from analyzer.reading.model import Op, PhaseName
from analyzer.reading.trace import Trace
from analyzer.words import counted
from recorder.tracefile.schema import Role

_SHARDED = "the ranks hold shards of the parameters, not replicas; compare this run with another run instead"


def compare_replicas(a: Trace, b: Trace, tolerance: Tolerance, start: tuple[int, int] | None) -> Diff:
    """Replicas get the same averaged gradients, so by default any bit that differs is drift."""
    first: Parting | None = None
    by_step: list[StepDistance] = []
    ops, compared, rounded = 0, 0, False
    blocks = steps.BlockReader(a, b)
    for span in steps.spans(a, b, steps.paired_steps(a, b, start)):
        marks = _Marks(*blocks.read(span))
        ops += marks.a.op_count + marks.b.op_count
        if _is_sharded(marks.a):
            return Diff("inconclusive", None, ops, (_SHARDED,), replicas=True)
        parameters = marks.role == Role.PARAMETER
        compared += int(parameters.sum())
        rounded |= bool(marks.distance[parameters].any())
        apart = np.flatnonzero(parameters & (marks.distance > tolerance.bound(0.0, marks.scale)))
        if first is None and len(apart):
            first = marks.explain(int(apart[0]), apart)
        by_step += [replace(row, loss=None) for row in growth.by_step(marks.a, marks.b, marks.partners)]
    gaps = () if compared else ("the ranks have no measured parameter in common",)
    verdict = "different" if first else "inconclusive" if gaps else "close" if rounded else "same"
    return Diff(verdict, first, ops, gaps, steps=len(by_step), by_step=tuple(by_step), replicas=True)  # type: ignore[arg-type]


def _is_sharded(block: Block) -> bool:
    names = [block.texts.operator(one).name for one in factorize(block.operator)[0]]
    layouts = factorize(block.values.layout[block.mark_value[block.mark_role == Role.PARAMETER]])[0]
    distributed = any("dtensor" in block.values.layouts[one].kind.lower() for one in layouts)
    return distributed or any(name.startswith("fsdp.") or "reduce_scatter" in name for name in names)


class _Marks:
    """The marks that both ranks have and measured."""

    def __init__(self, a: Block, b: Block) -> None:
        self.a, self.b = a, b
        self.partners = partners = align_marks(a, b)
        measured = (a.values.row[a.mark_value] >= 0) & (np.append(b.values.row[b.mark_value], -1)[partners] >= 0)
        self.rows = np.flatnonzero(measured)
        self.values = a.mark_value[self.rows], b.mark_value[partners[self.rows]]
        self.role, self.step = a.mark_role[self.rows], a.mark_step[self.rows]
        self.distance = a.values.distance(self.values[0], b.values, self.values[1])
        self.scale = np.maximum(a.values.rms(self.values[0]), b.values.rms(self.values[1]))

    def _name(self, row: int) -> str:
        return self.a.mark(self.a.op_count + int(self.rows[row])).name

    def explain(self, row: int, apart: Array) -> Parting:
        name, in_step = self._name(row), self.step == self.step[row]
        ours, theirs = int(self.values[0][row]), int(self.values[1][row])
        count = len({self._name(other) for other in apart[in_step[apart]].tolist()})
        parting = Parting(
            self.a.rows.numbers[self.step[row]],
            "optimizer",
            "kernel",
            _writer(self.a, ours),
            _writer(self.b, theirs),
            f"the update of `{name}` differs although its gradient agrees",
            values=Contrast(f"`{name}`", self.a.value(ours), self.b.value(theirs), float(self.distance[row])),
            evidence=(f"{counted(count, 'parameter')} apart in that step",),
            rank=self.b.rows.trace.rank,
        )
        return self._with_cause(parting, name, row, np.flatnonzero(in_step & (self.distance > 0)).tolist())

    def _with_cause(self, parting: Parting, name: str, row: int, differing: list[int]) -> Parting:
        before = [
            _before_update(block, int(values[row])) for block, values in zip((self.a, self.b), self.values, strict=True)
        ]
        if self.a.values.unequal(np.array(before[:1]), self.b.values, np.array(before[1:]))[0]:
            ops = self.a.first_reader(before[0]), self.b.first_reader(before[1])
            explanation = f"`{name}` differs before its update: the ranks did not start from, or load, the same weights"
            return replace(parting, phase="input", reason="input", a=ops[0], b=ops[1], explanation=explanation)
        for other in differing:
            if self.role[other] == Role.GRADIENT and self._name(other) == name:
                a, b = _writer(self.a, int(self.values[0][other])), _writer(self.b, int(self.values[1][other]))
                phase: PhaseName = a.phase if a else "backward"
                explanation = f"the gradient of `{name}` differs: it was not averaged over the ranks, or changed after"
                return replace(parting, phase=phase, reason="input", a=a, b=b, explanation=explanation)
        if not (parting.a and parting.b and parting.a.name == parting.b.name):
            return replace(parting, reason="structure", explanation=f"the ranks write `{name}` with other ops")
        if changed := changes(parting.a.arguments, parting.b.arguments):
            return replace(
                parting, reason="argument", arguments=changed, explanation=f"`{name}` is updated differently"
            )
        return parting


def _writer(block: Block, value: int) -> Op | None:
    op = int(block.writer[block.source[value]])
    return block.op(op) if op >= 0 else None


def _before_update(block: Block, value: int) -> int:
    """The same elements as the step first saw them."""
    storage, layout = block.rows.column("values", "storage"), block.values.layout[:-1]
    steps_of_values = block.rows.steps("values")
    same = (storage == storage[value]) & (layout == layout[value]) & (block.offsets[:-1] == block.offsets[value])
    return int(np.argmax(same & (steps_of_values == steps_of_values[value])))
