"""Leads from the backward pass to the forward pass."""

import numpy as np

from analyzer.dataflow.index import dataflow
from analyzer.reading.arrays import Groups
from analyzer.reading.model import Op
from analyzer.reading.step import Step, once_per_step
from recorder.tracefile.schema import MarkFlag, OpFlag, Role


@once_per_step
def loss_is_finite(step: Step) -> bool:
    roots = [mark for mark in step.marks(Role.ROOT) if not mark.flags & MarkFlag.NESTED]
    return not any(mark.value.kinds for mark in roots if mark.value)


@once_per_step
def scales_loss(step: Step) -> bool:
    """In a pipeline only the last stage has the op, but every stage has the scaler's note."""
    return bool((step.column("ops", "flags") & int(OpFlag.SCALES_LOSS)).any() or step.notes("scaler"))


def recomputed_from(step: Step, op: Op) -> Op | None:
    """The forward op that this one repeats under checkpointing: the same line, with the same results."""
    if op.phase != "backward" or OpFlag.OWN_STACK not in op.flags:
        return None
    summary = op.outputs[0].summary if op.outputs else None
    if summary is None:
        return None
    producers = dataflow(step).producers[_values_by_fingerprint(step)[summary.fingerprint]]
    candidates = map(step.op, np.unique(producers[(producers >= 0) & (producers < op.index)])[::-1].tolist())
    return next((each for each in candidates if each.phase == "forward" and _is_same_call(each, op)), None)


@once_per_step
def _values_by_fingerprint(step: Step) -> Groups:
    return Groups(step.summary_column("fingerprint"))


def _is_same_call(first: Op, second: Op) -> bool:
    shapes = [[value.shape for value in op.outputs] for op in (first, second)]
    return (first.name, first.location, shapes[0]) == (second.name, second.location, shapes[1])
