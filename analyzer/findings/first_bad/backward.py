"""Leads from the backward pass to the forward pass."""

import numpy as np

from analyzer.reading.model import Op
from analyzer.reading.step import Step
from recorder.tracefile.schema import MarkFlag, OpFlag, Role


def loss_is_finite(step: Step) -> bool:
    roots = [mark for mark in step.marks(Role.ROOT) if not mark.flags & MarkFlag.NESTED]
    return not any(mark.value.kinds for mark in roots if mark.value)


def recomputed_from(step: Step, op: Op) -> Op | None:
    """The forward op that this one repeats under checkpointing: the same line, with the same results."""
    if op.phase != "backward" or not op.flags & OpFlag.OWN_STACK:
        return None
    summary = op.outputs[0].summary if op.outputs else None
    if summary is None:
        return None
    producers = step.producers[step.summary_column("fingerprint") == summary.fingerprint]
    candidates = map(step.op, np.unique(producers[(producers >= 0) & (producers < op.index)])[::-1].tolist())
    return next((each for each in candidates if each.phase == "forward" and _is_same_call(each, op)), None)


def _is_same_call(first: Op, second: Op) -> bool:
    shapes = [[value.shape for value in op.outputs] for op in (first, second)]
    return (first.name, first.location, shapes[0]) == (second.name, second.location, shapes[1])
