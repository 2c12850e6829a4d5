"""Compares two traces, block by block."""

from dataclasses import replace

import numpy as np

from analyzer.findings.diff import blind_spots, growth, precision, steps
from analyzer.findings.diff.answer import Diff, ModuleDistance, Parting, StepDistance
from analyzer.findings.diff.explain import Explainer
from analyzer.findings.diff.judge import Judge, Suspect
from analyzer.findings.diff.outcomes import Outcomes
from analyzer.findings.diff.pairing import Pairing, PairKind
from analyzer.findings.diff.setup import allows_tf32
from analyzer.findings.diff.tolerance import GROSS, Tolerance
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import StepFlag

_LATER_BLOCKS = 8  # after the runs have parted, only so many are read, to show the growth
_EARLY_OPS, _SHARED = 100, 1e-5  # one of so many first results, found this near in the other run, relates the two


class TraceComparison:
    def __init__(self, a: Trace, b: Trace, tolerance: Tolerance, exact: bool) -> None:
        self.a, self.b = a, b
        self.tolerance, self.exact = tolerance, exact
        self.tf32 = allows_tf32(a) or allows_tf32(b)
        self.first: Parting | None = None
        self.first_bitwise: Parting | None = None
        self.by_module: tuple[ModuleDistance, ...] = ()
        self.by_step: list[StepDistance] = []
        self.ops = self.steps = self.paired = 0
        self.unpaired = np.zeros(2, int)
        self.carried = 0.0
        self.related = False
        self.gaps: dict[str, str] = {}  # the first of each kind
        self.blocks = steps.BlockReader(a, b)

    def run(self, start: tuple[int, int] | None) -> Diff:
        pairs = steps.paired_steps(self.a, self.b, start)
        spans = list(steps.spans(self.a, self.b, pairs))
        while spans and self.first is None and (self.related or not self.paired):
            self._compare(spans.pop(0))
        if not self.related:
            return Diff("inconclusive", None, self.ops, (self._why_not_compared(pairs),), steps=self.steps)
        for span in spans[::-1][:: len(spans) // _LATER_BLOCKS + 1][::-1]:
            a, b = self.blocks.read(span)
            self.by_step += growth.by_step(a, b, Outcomes(a, b).partner)
        return Diff(
            "different" if self.first else "close" if self.first_bitwise else "same",
            self.first,
            self.ops,
            gaps=() if self.first else tuple(self.gaps.values()),
            first_bitwise=self.first_bitwise,
            steps=self.steps,
            paired=self.paired,
            unpaired=(int(self.unpaired[0]), int(self.unpaired[1])),
            by_module=self.by_module,
            by_step=tuple(self.by_step),
            remarks=tuple(self._left_out(pairs)),
        )

    def _compare(self, span: list[steps.StepPair]) -> None:
        a, b = self.blocks.read(span)
        pairing = Pairing(a, b, self.tolerance, self.carried, self.tf32)
        self.by_step += growth.by_step(a, b, pairing.outcomes.partner)
        self.ops += a.op_count + b.op_count
        self.steps += int(np.count_nonzero(a.rows.flags & int(StepFlag.TAIL) == 0))
        self.paired += int(np.count_nonzero(pairing.kind == PairKind.OP))
        self.unpaired += [int(unpaired.sum()) for unpaired in pairing.unpaired]
        self.related = self.related or _are_related(pairing)
        if not self.related:
            return
        judge = Judge(pairing)
        suspect = judge.run()
        if suspect is None and self.tolerance.derived and (far := precision.far_apart(pairing)) is not None:
            suspect = precision.lost_digits(pairing, far)
        bitwise = None if self.first_bitwise else _first_bitwise(judge, suspect)
        if self.exact and bitwise:
            suspect, bitwise = bitwise, None
        if bitwise:
            self.first_bitwise = Explainer(judge, bitwise).explain()
        if shown := suspect or bitwise:
            self.by_module = growth.by_module(pairing, shown.pair)
        found = Explainer(judge, suspect).explain() if suspect else None
        if found and (gap := blind_spots.other_sizes(found)):
            found, self.gaps["sizes"] = None, self.gaps.get("sizes", gap)
        self.gaps = blind_spots.of(judge) | self.gaps
        partings = [found, self._raised_in_one(span)]
        self.first = min(filter(None, partings), key=lambda parting: parting.step, default=None)
        self.first = self.first and self._with_skipped_update(self.first)
        self.carried = max(self.carried, _largest_error(judge))

    def _with_skipped_update(self, first: Parting) -> Parting:
        """Loss scaling is undone before the update, so it shows as a difference only if that update was skipped."""
        for name, trace, op in (("a", self.a, first.a), ("b", self.b, first.b)):
            if op and any(note.facts["skipped"] for note in trace.step(op.step).notes("scaler")):
                skipped = f"in {name}, the scaled gradients were not finite, so `GradScaler` skipped this update"
                first = replace(first, evidence=(*first.evidence, skipped))
        return first

    def _raised_in_one(self, span: list[steps.StepPair]) -> Parting | None:
        for rows in span:
            raised = [
                bool(trace.step_flags[row] & int(StepFlag.RAISED))
                for trace, row in zip((self.a, self.b), rows, strict=True)
            ]
            if raised[0] != raised[1]:
                side = raised.index(True)
                trace = (self.a, self.b)[side]
                step = trace.step(trace.step_numbers[rows[side]])
                op = step.op(len(step) - 1) if len(step) else None
                error = (trace.exception or {}).get("type", "an exception")
                explanation = f"only {'ab'[side]} raised {error}, at or after this op"
                number, phase = self.a.step_numbers[rows[0]], op.phase if op else "forward"
                parting = Parting(number, phase, "structure", None, None, explanation, rank=self.a.rank)
                return replace(parting, b=op) if side else replace(parting, a=op)
        return None

    def _why_not_compared(self, pairs: list[steps.StepPair]) -> str:
        if pairs:
            return "the traces do not align: they share too few ops and values to be runs of one program"
        ours, theirs = self.a.step_numbers, self.b.step_numbers
        hint = f"; --steps {ours[0]}:{theirs[0]} pairs them by hand" if ours and theirs else ""
        return f"the traces have no step in common: a has {steps.ranges(ours)} and b has {steps.ranges(theirs)}{hint}"

    def _left_out(self, pairs: list[steps.StepPair]) -> list[str]:
        remarks = []
        for side, trace in enumerate((self.a, self.b)):
            alone = trace.step_flags & int(StepFlag.TAIL) == 0
            alone[[pair[side] for pair in pairs]] = False
            if numbers := [trace.step_numbers[row] for row in np.flatnonzero(alone)]:
                remarks.append(f"steps of {'ab'[side]} that were not compared: {steps.ranges(numbers)}")
        return remarks


def _are_related(pairing: Pairing) -> bool:
    """Runs of one program share values, or else most of their ops."""
    a, inputs = pairing.a, pairing.inputs
    sizeable = (a.values.numel[inputs.a] > 1) & (inputs.scale > 0) & (a.values.row[inputs.a] >= 0)
    paired = int(np.count_nonzero(pairing.kind == PairKind.OP))
    fewest, most = sorted(paired + int(unpaired.sum()) for unpaired in pairing.unpaired)
    if (sizeable & (inputs.distance < GROSS / 5) & pairing.given).any() or (paired and 2 * paired >= most):
        return True
    given = [
        block.values.fingerprint(
            np.flatnonzero((block.source < 0) & (block.values.rms(np.arange(len(block.source))) > 0))
        )
        for block in pairing.blocks
    ]
    return bool(fewest and (np.isin(given[0], given[1]).any() or _share_early_results(pairing)))


def _share_early_results(pairing: Pairing) -> bool:
    a = pairing.a
    made = a.first_write(np.flatnonzero(a.computes)[:_EARLY_OPS])
    made = made[(a.values.bags(made).spread > GROSS) & (a.values.eps[made] > 0) & (a.values.rms(made) > 0)]
    return bool(pairing.counterparts.exist(0, made, _SHARED).any())


def _first_bitwise(judge: Judge, suspect: Suspect | None) -> Suspect | None:
    """The first pair before `suspect` with other bits, not counting the inside of a rewrite."""
    pairing, inputs, outputs = judge.pairing, judge.inputs, judge.outputs
    is_op = pairing.kind == PairKind.OP
    in_inputs = (inputs.distance > 0) & (pairing.in_order | (pairing.kind[inputs.pair] == PairKind.PARTS))
    unequal = np.where(is_op, outputs.per_pair(outputs.distance > 0), inputs.per_pair(in_inputs)) & ~judge.differing
    pairs = np.flatnonzero(unequal[: suspect.pair if suspect else None])
    if not len(pairs):
        return None
    pair = int(pairs[0])
    link = next((link for link in inputs.rows(pair) if in_inputs[link] and _began_earlier(pairing, link)), None)
    changed = judge.changed_arguments(pair, False, True) if is_op[pair] else ()
    return Suspect(pair, "argument", arguments=changed) if changed else Suspect(pair, "rounding", link)


def _began_earlier(pairing: Pairing, link: int) -> bool:
    """Whether an input's other bits come from a rewrite, or from a cast there and back, and not from its reader."""
    inputs = pairing.inputs
    if pairing.kind[inputs.pair[link]] != PairKind.OP or not (pairing.wired[link] or pairing.given[link]):
        return True
    (a, b), ours, theirs = pairing.blocks, inputs.a[link], inputs.b[link]
    return bool(a.values.dtype[ours] == b.values.dtype[theirs] and a.path_eps[ours] != b.path_eps[theirs])


def _largest_error(judge: Judge) -> float:
    agreeing = [side.distance[~judge.differing[side.pair]] for side in (judge.inputs, judge.outputs)]
    return min(max(float(distances.max(initial=0)) for distances in agreeing), 1.0)
