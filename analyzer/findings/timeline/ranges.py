"""How much of its dtype's range each module uses."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analyzer.dataflow.unwritten import Unwritten
from analyzer.findings.timeline.answer import Extreme
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import own_frame
from analyzer.reading.rows import Rows
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from analyzer.words import place
from recorder.rules.masks import SMALLEST_MASK
from recorder.tracefile.schema import NO_ROW, NO_TEXT, Kind, OperandFlag, OpFlag, Phase, Role, ValueFlag

_FLOAT16 = FLOAT_LIMITS["float16"]
_MASK_TOLERANCE = 0.01  # a mask is added to scores, which shift it a little


@dataclass(frozen=True)
class _Record:
    score: float
    magnitude: float
    step: int
    op: int
    value: int


class Activations(NamedTuple):
    """By module, in the order in which they were made."""

    peaks: dict[str, float]
    sound: dict[str, float]  # without those from the step's first inf or nan on


class _Outputs:
    """The floating-point tensors that a step's forward and backward ops wrote, as columns."""

    def __init__(self, step: Step, unwritten: NDArray[np.bool_]) -> None:
        self.step = step
        layouts, of_value = np.unique(step.column("values", "layout"), return_inverse=True)
        found = (FLOAT_LIMITS.get(step.texts.layout(layout).dtype) for layout in layouts.tolist())
        limits = np.array([limit.max if limit else 0.0 for limit in found])[of_value]
        lowest, highest = (step.summary_column(name, np.nan) for name in ("min", "max"))
        counted = (step.column("ops", "phase") != Phase.OPTIMIZER) & (
            step.column("ops", "flags") & int(OpFlag.SCALES_LOSS) == 0
        )
        values = step.column("operands", "value")
        written = step.operand_is_output & (step.column("operands", "flags") & int(OperandFlag.WRITTEN) != 0)
        rows = written & counted[step.operand_ops] & (limits[values] > 0) & (step.summary_rows[values] != NO_ROW)
        rows &= ~_by_products(step) & ~unwritten[values]
        self.ops, self.values = step.operand_ops[rows], values[rows]
        self.limits = limits[self.values]
        self.forward = step.column("ops", "phase")[self.ops] == Phase.FORWARD
        self.are_activations = self.forward & ~_are_weights(step)[self.values] & ~_only_copy(step)[self.ops]
        self.kinds = step.value_kinds[self.values]
        self.rms = step.summary_column("rms")[self.values]
        self.peaks = np.maximum(self._unmasked(lowest[self.values]), self._unmasked(highest[self.values]))
        modules = step.op_modules[self.ops].astype(np.int64)
        self.owners = np.where(modules == NO_TEXT, -step.op_stacks[self.ops].astype(np.int64), modules)

    def _unmasked(self, ends: NDArray[np.float64]) -> NDArray[np.float64]:
        """The magnitudes, with 0 for a mask: a large constant written in the code, or the dtype's very limit."""
        magnitudes = np.abs(np.nan_to_num(ends))
        literals = np.unique(np.abs(self.step.column("scalars", "number")))
        literals = literals[(literals >= SMALLEST_MASK) & np.isfinite(literals)]
        slack = np.where(ends < 0, _MASK_TOLERANCE, 0.0)
        next_literal = np.append(literals, np.inf)[literals.searchsorted(magnitudes * (1 - slack))]
        is_mask = (next_literal * (1 - slack) <= magnitudes) | (ends == -self.limits)
        return np.where(is_mask & self.forward, 0.0, magnitudes)

    def best(self, scores: NDArray[Any], among: NDArray[np.bool_]) -> list[int]:
        """For each owner, the first row with its highest score; in the order of the rows."""
        rows = np.flatnonzero(among)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        return sorted(rows[np.unique(self.owners[rows], return_index=True)[1]].tolist())


def _are_weights(step: Step) -> NDArray[np.bool_]:
    """By value. A program may write its parameters outside an update."""
    storages, marked = step.column("values", "storage"), step.column("marks", "value")
    parameters = marked[(step.column("marks", "role") == Role.PARAMETER) & (marked != NO_ROW)]
    flagged = step.column("values", "flags") & int(ValueFlag.PARAMETER) != 0
    return np.isin(storages, np.concatenate([storages[parameters], storages[flagged]]))


def _only_copy(step: Step) -> NDArray[np.bool_]:
    """By op. Autocast's casts of a module's input and weights would hide what the module makes of them."""
    return step.ops_where(lambda operator: operator.facts.copies and "writes" not in operator.traits)


def _by_products(step: Step) -> NDArray[np.bool_]:
    """The operand rows that are no activations: the seed of `backward`, a norm's 1 / std, a loss's total weight."""
    operators, of_op = np.unique(step.column("ops", "operator"), return_inverse=True)
    counts = (step.texts.operator(each).facts.activations for each in operators.tolist())
    kept = np.array([np.inf if count is None else count for count in counts])[of_op]
    end = step.operand_starts[:-1] + step.column("ops", "inputs") + kept
    forward = step.column("ops", "phase") == Phase.FORWARD
    rows: NDArray[np.bool_] = forward[step.operand_ops] & (np.arange(step.rows("operands")) >= end[step.operand_ops])
    return rows


class Ranges:
    """Keeps each module's extremes over the steps that it is given."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._unwritten = Unwritten()
        self.limits: dict[str, float] = {}  # of each module's activations
        self._closest: dict[str, _Record] = {}
        self._too_large: dict[str, _Record] = {}
        self._too_small: dict[str, _Record] = {}

    def add(self, step: Step, *, went_bad: bool) -> Activations:
        """In any other step an inf or a nan is a mask or a placeholder."""
        row = bisect_left(self._trace.step_numbers, step.number)
        made = _Outputs(step, self._unwritten.among(Rows(self._trace, row, row + 1)))
        wide, sized = made.limits > _FLOAT16.max, made.peaks > 0
        self._keep(self._closest, made, made.peaks / made.limits, made.peaks, sized)
        self._keep(self._too_large, made, made.peaks, made.peaks, wide & (made.peaks > _FLOAT16.max))
        self._keep(self._too_small, made, -made.rms, made.rms, wide & sized & (made.rms < _FLOAT16.smallest))
        counted = made.are_activations & sized
        peaks = self._peaks(made, counted)
        broken = np.flatnonzero(made.are_activations & (made.kinds & int(Kind.NAN | Kind.POS_INF) != 0) & went_bad)
        if not len(broken):
            return Activations(peaks, peaks)
        sound = self._peaks(made, counted & (made.ops < made.ops[broken[0]]))
        firsts = np.sort(broken[np.unique(made.owners[broken], return_index=True)[1]]).tolist()
        kinds = {self._name(int(made.owners[row])): np.nan if made.kinds[row] & Kind.NAN else np.inf for row in firsts}
        return Activations({name: peak for name, peak in peaks.items() if name not in kinds} | kinds, sound)

    def _peaks(self, made: _Outputs, among: NDArray[np.bool_]) -> dict[str, float]:
        peaks: dict[str, float] = {}
        for row in made.best(made.peaks, among):
            owner = self._name(int(made.owners[row]))
            peaks[owner] = max(peaks.get(owner, 0.0), float(made.peaks[row]))
            self.limits[owner] = min(self.limits.get(owner, np.inf), float(made.limits[row]))
        return peaks

    def _keep(
        self,
        records: dict[str, _Record],
        made: _Outputs,
        scores: NDArray[np.float64],
        magnitudes: NDArray[np.float64],
        among: NDArray[np.bool_],
    ) -> None:
        for row in made.best(scores, among):
            owner = self._name(int(made.owners[row]))
            if owner not in records or scores[row] > records[owner].score:
                where = made.step.number, int(made.ops[row]), int(made.values[row])
                records[owner] = _Record(float(scores[row]), float(magnitudes[row]), *where)

    def _name(self, owner: int) -> str:
        texts = self._trace.texts
        return (texts.name(owner) or "?") if owner > 0 else place(own_frame(texts.stack(-owner)))

    def headroom(self) -> tuple[Extreme, ...]:
        return _descending(self._extremes(self._closest))

    def float16_overflow(self) -> tuple[Extreme, ...]:
        return _descending(self._extremes(self._too_large))

    def float16_underflow(self) -> tuple[Extreme, ...]:
        return _descending(self._extremes(self._too_small))

    def _extremes(self, records: dict[str, _Record]) -> Iterator[tuple[float, Extreme]]:
        for owner, record in sorted(records.items(), key=lambda item: item[1].step):  # each step is read once
            step = self._trace.step(record.step)
            op, dtype = step.op(record.op), step.value(record.value).dtype
            share = record.magnitude / FLOAT_LIMITS[dtype].max
            name = op.node or op.operator.short_name
            yield record.score, Extreme(owner, op.phase, dtype, record.magnitude, op.id, name, op.location, share)


def _descending(scored: Iterable[tuple[float, Extreme]]) -> tuple[Extreme, ...]:
    return tuple(extreme for _, extreme in sorted(scored, key=lambda pair: -pair[0]))
