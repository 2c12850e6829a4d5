"""The size of each gradient in a step, as the backward pass left it: before clipping, without the loss scale."""

import math
from collections.abc import Collection

from analyzer.findings.grads.marks import AROUND_UPDATE, mark_rows
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_ROW, Role


def loss_scale(step: Step) -> float:
    scale = next((float(note.facts.get("scale") or 1) for note in step.notes("scaler")), 1.0)
    return scale if 0 < scale < math.inf else 1.0


def was_skipped(step: Step) -> bool:
    return any(note.facts.get("skipped") for note in step.notes("scaler"))


class Norms:
    """The 2-norms of a step's values."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._rms, self._nans = step.summary_column("rms"), step.summary_column("nan")
        self._scale = loss_scale(step)

    def of(self, value: int, *, scaled: bool) -> float | None:
        step = self._step
        if value == NO_ROW or step.summary_rows[value] == NO_ROW:
            return None
        if step.value_kinds[value]:
            return math.nan if self._nans[value] else math.inf
        numel = step.texts.layout(step.column("values", "layout").item(value)).numel
        return float(self._rms[value]) * math.sqrt(numel) / (self._scale if scaled else 1.0) if numel else 0.0


def gradient_norms(step: Step) -> dict[str, float]:
    """The 2-norm of each measured gradient, by the name of its tensor."""
    norms, at_update, after_backward = Norms(step), dict[str, float](), dict[str, float]()
    for mark in mark_rows(step, Role.GRADIENT):
        found = at_update if mark.flags & AROUND_UPDATE else after_backward
        if (norm := norms.of(mark.value, scaled=found is after_backward)) is not None:
            found[mark.name] = norm
    return at_update | after_backward


def total_norm(norms: Collection[float]) -> float:
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)  # hypot would let an inf hide a nan
