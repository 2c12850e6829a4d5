"""The size of each gradient in a step, as the backward pass left it: before clipping, without the loss scale."""

import math

import numpy as np

from analyzer.step import Step
from recorder.tracefile.schema import NO_ROW, MarkFlag, Role

AROUND_UPDATE = MarkFlag.BEFORE_UPDATE | MarkFlag.AFTER_UPDATE


def loss_scale(step: Step) -> float:
    scale = next((float(note.facts.get("scale") or 1) for note in step.notes("scaler")), 1.0)
    return scale if 0 < scale < math.inf else 1.0


def was_skipped(step: Step) -> bool:
    return any(note.facts.get("skipped") for note in step.notes("scaler"))


def gradient_norms(step: Step) -> dict[str, float]:
    """The 2-norm of each measured gradient, by the name of its tensor."""
    values, flags = step.column("marks", "value"), step.column("marks", "flags")
    rows = np.flatnonzero((step.column("marks", "role") == Role.GRADIENT) & (values != NO_ROW))
    rows = rows[step.summary_rows[values[rows]] != NO_ROW]
    if not len(rows):
        return {}
    texts, scale, gradients = step.trace.texts, loss_scale(step), values[rows]
    sizes = np.array([texts.layout(layout).numel for layout in step.column("values", "layout")[gradients].tolist()])
    with np.errstate(over="ignore"):
        norms = np.nan_to_num(step.summary_column("rms")[gradients]) * np.sqrt(sizes)
    norms[step.value_kinds[gradients] != 0] = math.inf
    norms[step.summary_column("nan")[gradients] > 0] = math.nan
    after_backward, at_update = dict[str, float](), dict[str, float]()
    for name, bits, norm in zip(
        step.column("marks", "name")[rows].tolist(), flags[rows].tolist(), norms.tolist(), strict=True
    ):
        if not bits & AROUND_UPDATE:
            after_backward[texts.name(name) or ""] = norm / scale
        elif bits & MarkFlag.BEFORE_UPDATE:
            at_update[texts.name(name) or ""] = norm
    return at_update | after_backward


def gradient_norm(step: Step, index: int) -> float | None:
    value = step.value(index)
    if value.summary is None:
        return None
    if value.kinds:
        return math.nan if value.summary.nan else math.inf
    return value.summary.rms * math.sqrt(value.layout.numel) / loss_scale(step) if value.layout.numel else 0.0
