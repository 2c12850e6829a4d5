"""How the loss, the gradients and the activations changed over the steps."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from analyzer.errors import AnalysisError
from analyzer.findings.grads.norms import gradient_norms, loss_scale, was_skipped
from analyzer.findings.timeline.answer import Extreme, Growth, Point, Series, Timeline
from analyzer.findings.timeline.growth import find_growth
from analyzer.findings.timeline.ranges import Ranges
from analyzer.model import Value
from analyzer.step import Step
from analyzer.trace import Trace
from recorder.tracefile.schema import Kind, MarkFlag, Role, StepFlag

__all__ = ["Extreme", "Growth", "Point", "Series", "Timeline", "timeline"]

_ByStep = dict[int, dict[str, float]]


def timeline(trace: Trace) -> Timeline:
    points, gradients = _history(trace)
    activations: _ByStep = {}
    ranges = Ranges(trace)
    for step in trace.steps():
        if not len(step) or (step.flags & StepFlag.TAIL and trace.step_count):
            continue
        peaks = activations[step.number] = ranges.add(step)
        norms = gradients[step.number] = gradient_norms(step)
        module = max(peaks, key=peaks.__getitem__, default=None)
        peak = None if module is None else peaks[module]
        points[step.number] = Point(step.number, True, _loss(step), _total(norms), peak, module, was_skipped(step))
    ordered = tuple(points[number] for number in sorted(points))
    usual = [point.step for point in ordered if not point.skipped]  # a scaler's overflows are no growth
    return Timeline(
        points=ordered,
        activations=_series(ordered, activations),
        gradients=_series(ordered, gradients),
        growth=find_growth(activations, {number: gradients[number] for number in usual}),
        headroom=ranges.headroom(),
        float16_overflow=ranges.float16_overflow(),
        float16_underflow=ranges.float16_underflow(),
        rank=trace.rank,
        ops=trace.op_count,
        gaps=trace.gaps,
    )


def _history(trace: Trace) -> tuple[dict[int, Point], _ByStep]:
    """What `watch` kept of the steps that it did not record."""
    points, gradients = dict[int, Point](), _ByStep()
    for note in trace.notes("history"):
        steps, losses, names = (note.facts[key] for key in ("steps", "loss", "parameters"))
        data = note.data()
        if len(losses) != len(steps) or len(data) != 4 * len(steps) * len(names):
            raise AnalysisError(f"{trace.path}: the history of unrecorded steps is malformed")
        table = np.frombuffer(data, "<f4").reshape(len(steps), len(names))
        for number, loss, row in zip(steps, losses, table.tolist(), strict=True):
            norms = gradients[number] = {
                name: norm for name, norm in zip(names, row, strict=True) if not math.isnan(norm)
            }
            points[number] = Point(number, False, None if loss is None else float(loss), _total(norms))
    return points, gradients


def _total(norms: Mapping[str, float]) -> float | None:
    if any(map(math.isnan, norms.values())):
        return math.nan  # hypot would let an inf hide it
    return math.hypot(*norms.values()) if norms else None


def _loss(step: Step) -> float | None:
    """The number that the step returned; failing that, the sum of its backward roots."""
    for note in step.notes("result"):
        return float(note.facts["number"])
    results = [_number(mark.value) for mark in step.marks(Role.RESULT)]
    if len(results) == 1 and results[0] is not None:
        return results[0]
    roots = (_number(mark.value) for mark in step.marks(Role.ROOT) if not mark.flags & MarkFlag.NESTED)
    losses = [root for root in roots if root is not None]
    return sum(losses) / loss_scale(step) if losses else None


def _number(value: Value | None) -> float | None:
    if value is None or value.summary is None or value.layout.numel != 1 or "float" not in value.dtype:
        return None
    non_finite = {Kind.NAN: math.nan, Kind.POS_INF: math.inf, Kind.NEG_INF: -math.inf}
    return non_finite.get(value.kinds, value.summary.min)


def _series(points: Sequence[Point], by_step: _ByStep) -> tuple[Series, ...]:
    names = dict.fromkeys(name for numbers in by_step.values() for name in numbers)
    rows = [by_step.get(point.step, {}) for point in points]
    return tuple(Series(name, tuple(row.get(name) for row in rows)) for name in names)
