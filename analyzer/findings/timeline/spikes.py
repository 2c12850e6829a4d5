"""Lists the spikes, and finds where the size came in by comparing each with an ordinary step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from analyzer.dataflow.index import dataflow
from analyzer.findings.grads.marks import AROUND_UPDATE
from analyzer.findings.timeline.answer import Point, Spike
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from recorder.rules.spikes import Spikes
from recorder.tracefile.schema import NO_ROW, OperandFlag, Role

_LEAST_RISE = 3.0  # of a tensor's peak; two ordinary batches differ by less
_MAX_EXPLAINED = 32


def find_spikes(trace: Trace, points: Sequence[Point]) -> tuple[Spike, ...]:
    noted = [note.facts for note in trace.notes("spike")] if trace.options.get("watch") else list(_among(points))
    steps = {facts["step"] for facts in noted}
    ordinary = [
        point.step
        for point in points
        if point.recorded
        and point.step not in steps
        and not point.skipped
        and np.isfinite(point.gradient_norm or np.nan)
    ]
    spikes = []
    for count, facts in enumerate(noted):
        step, op = facts["step"], None
        if ordinary and trace.has_step(step) and count < _MAX_EXPLAINED:
            baseline = min(ordinary, key=lambda each: abs(each - step))
            op = _where_size_came_in(trace.step(step), trace.step(baseline), facts["norm"] / facts["usual"])
        samples = tuple(facts.get("samples", ()))
        spikes.append(Spike(step, facts["norm"], facts["usual"], op, samples, facts.get("batch"), facts.get("epoch")))
    return tuple(spikes)


def _among(points: Sequence[Point]) -> Iterator[dict[str, Any]]:
    spikes = Spikes()
    for point in points:
        if point.gradient_norm is not None and not point.skipped and (usual := spikes.add(point.gradient_norm)):
            yield {"step": point.step, "norm": point.gradient_norm, "usual": usual}


def _where_size_came_in(step: Step, baseline: Step, rise: float) -> Op | None:
    """Goes back from the largest gradient for as long as an operand is out of the ordinary too."""
    twins = dict(zip(_keys(baseline), range(len(baseline)), strict=True))
    keys, writers, least = list(_keys(step)), dataflow(step).writers, max(_LEAST_RISE, rise**0.25)
    gradients = [mark.value for mark in step.marks(Role.GRADIENT) if mark.value and not mark.flags & AROUND_UPDATE]
    value, op = max(gradients, key=_peak, default=None), None
    while value is not None and (index := writers.item(value.index)) != NO_ROW and (op is None or index < op.index):
        op = step.op(index)
        if keys[index] not in twins:  # the ordinary step did not run it
            break
        pairs = zip(op.inputs, baseline.op(twins[keys[index]]).inputs, strict=False)
        rises = [(_peak(own) / _peak(usual), own) for own, usual in pairs if _peak(usual) and "float" in own.dtype]
        most, value = max(rises, key=lambda pair: pair[0], default=(0.0, None))
        if most < least:
            break
        if value is not None and writers.item(value.index) == NO_ROW:
            return _first_reader(step, value) or op
    return op


def _first_reader(step: Step, value: Value) -> Op | None:
    """Of a tensor from outside, such as a worker's batch, which a backward op may only have saved."""
    uses = dataflow(step).inputs(value.storage, OperandFlag.READ)
    return step.op(int(uses.ops[0])) if len(uses.ops) else None


def _keys(step: Step) -> Iterator[tuple[object, ...]]:
    """Two ops have the same key if the same line ran the same operator for the same time in their steps."""
    counts: Counter[tuple[int, ...]] = Counter()
    columns = (step.op_stacks, step.op_modules, step.column("ops", "operator"), step.column("ops", "phase"))
    for site in zip(*(column.tolist() for column in columns), strict=True):
        counts[site] += 1
        yield site, counts[site]


def _peak(value: Value) -> float:
    return value.summary.peak if value.summary else 0.0
