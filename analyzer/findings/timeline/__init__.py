"""How the loss, the gradients and the activations changed over the steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from analyzer.errors import AnalysisError
from analyzer.findings.grads.marks import AROUND_UPDATE, mark_rows
from analyzer.findings.grads.norms import gradient_norms, loss_scale, total_norm, was_skipped
from analyzer.findings.timeline.answer import Extreme, Growth, Point, Series, Spike, Timeline
from analyzer.findings.timeline.growth import find_growth
from analyzer.findings.timeline.ranges import Ranges
from analyzer.findings.timeline.spikes import find_spikes
from analyzer.reading.model import Mark
from analyzer.reading.step import Step
from analyzer.reading.trace import NO_OPS, Trace
from recorder.tracefile.schema import NO_ROW, Kind, MarkFlag, Role, StepFlag

__all__ = ["Extreme", "Growth", "Point", "Series", "Spike", "Timeline", "timeline"]

_ByStep = dict[int, dict[str, float]]


def timeline(trace: Trace) -> Timeline:
    points, gradients = _history(trace)
    activations, sound, weights = _ByStep(), _ByStep(), _ByStep()
    ranges = Ranges(trace)
    for step in trace.steps():
        if not len(step) or (step.flags & StepFlag.TAIL and trace.step_count):
            continue
        watched = points.get(step.number) if trace.options.get("watch") else None  # a replay may hold only a part
        norms = gradients[step.number] = gradients[step.number] if watched else gradient_norms(step)
        loss = watched.loss if watched else _loss(step)
        point = Point(step.number, True, loss, _total(norms), skipped=was_skipped(step))
        activations[step.number], sound[step.number] = ranges.add(step, went_bad=_went_bad(step, point))
        weights[step.number] = _weights(step)
        points[step.number] = _with_worst(point, activations[step.number])
    ordered = tuple(points[number] for number in sorted(points))
    usual = [point.step for point in ordered if not point.skipped]  # a scaler's overflows are no growth
    course = ({}, {}) if trace.options.get("watch") else (sound, weights)  # replayed steps show no course
    return Timeline(
        points=ordered,
        activations=tuple(replace(each, limit=ranges.limits.get(each.name)) for each in _series(ordered, activations)),
        gradients=_series(ordered, gradients),
        growth=find_growth(*course, {number: gradients[number] for number in usual}),
        headroom=ranges.headroom(),
        float16_overflow=ranges.float16_overflow(),
        float16_underflow=ranges.float16_underflow(),
        rank=trace.rank,
        world_size=trace.world_size,
        ops=trace.op_count,
        gaps=tuple(gap for gap in trace.gaps if not (points and gap.endswith(NO_OPS))),
        spikes=find_spikes(trace, ordered),
        weights=_series(ordered, weights),
    )


def _went_bad(step: Step, point: Point) -> bool:
    if point.loss is None and any(mark.value and mark.value.kinds & Kind.NAN for mark in step.marks(Role.RESULT)):
        return True
    return not math.isfinite(point.loss or 0) or not (point.skipped or math.isfinite(point.gradient_norm or 0))


def _with_worst(point: Point, peaks: Mapping[str, float]) -> Point:
    broken = (name for name, peak in peaks.items() if not math.isfinite(peak))
    module = next(broken, None) or max(peaks, key=peaks.__getitem__, default=None)
    return point if module is None else replace(point, activation=peaks[module], module=module)


def _weights(step: Step) -> dict[str, float]:
    """As the step's forward pass met them."""
    sizes = np.where(step.value_kinds & int(Kind.NAN), np.nan, np.where(step.value_kinds, np.inf, step.value_peaks))
    found: dict[str, float] = {}
    for mark in mark_rows(step, Role.PARAMETER):
        if mark.value != NO_ROW and step.summary_rows[mark.value] != NO_ROW:
            found.setdefault(mark.name, sizes.item(mark.value))
    return found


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
    return total_norm(norms.values()) if norms else None


def _loss(step: Step) -> float | None:
    """The loss that the step returned; failing that, the sum of the roots of its `backward` calls."""
    returned = [float(note.facts["number"]) for note in step.notes("result") if note.facts["name"] == "loss"]
    returned += _numbers([mark for mark in step.marks(Role.RESULT) if mark.name == "loss"])
    if returned:
        return returned[0]
    roots = [mark for mark in step.marks(Role.ROOT) if not mark.flags & MarkFlag.NESTED]
    losses = list(_numbers(_storing_gradients(step, roots) or roots))
    return sum(losses) / loss_scale(step) if losses else None


def _storing_gradients(step: Step, roots: Sequence[Mark]) -> list[Mark]:
    """Leaves out the roots of `autograd.grad`, after which no gradient is marked."""
    stored = {mark.position for mark in mark_rows(step, Role.GRADIENT) if not mark.flags & AROUND_UPDATE}
    starts = {max((root.position for root in roots if root.position < end), default=None) for end in stored}
    return [root for root in roots if root.position in starts]


def _numbers(marks: Sequence[Mark]) -> Iterator[float]:
    non_finite = {Kind.NAN: math.nan, Kind.POS_INF: math.inf, Kind.NEG_INF: -math.inf}
    for value in (mark.value for mark in marks):
        if value and value.summary and value.layout.numel == 1 and "float" in value.dtype:
            yield non_finite.get(value.kinds, value.summary.min)


def _series(points: Sequence[Point], by_step: _ByStep) -> tuple[Series, ...]:
    names = dict.fromkeys(name for numbers in by_step.values() for name in numbers)
    rows = [by_step.get(point.step, {}) for point in points]
    return tuple(Series(name, tuple(row.get(name) for row in rows)) for name in names)
