"""Where a value is bad, and how an op's output elements depend on an operand's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from analyzer.dataflow.regions import Mask
from analyzer.findings.first_bad.scan import LARGE, NAN
from analyzer.reading.model import Op, TensorArgument, Value
from analyzer.reading.saved import saved_array
from analyzer.reading.step import Step
from recorder.tracefile.schema import Kind, OperandFlag

MAX_ELEMENTS = 1 << 22


def is_uniform(value: Value, kind: int) -> bool:
    return kind != LARGE and value.summary is not None and value.summary.count(Kind(kind)) == value.layout.numel


def positions(step: Step, value: Value, kind: int) -> Mask:
    """Where the value holds the kind, if the recorder kept that."""
    note = None if kind == LARGE else step.note_about_value("map", value.index)
    if note is None or value.layout.numel > MAX_ELEMENTS:
        return None
    plane = np.frombuffer(note.data(), np.uint8).reshape(3, -1)[kind.bit_length() - 1]
    return np.unpackbits(plane, count=value.layout.numel).astype(bool).reshape(value.shape)


def is_located(step: Step, value: Value, kind: int) -> bool:
    return is_uniform(value, kind) or positions(step, value, kind) is not None


def argument_name(op: Op, place: int) -> str:
    for name, argument in op.arguments.items():
        if TensorArgument(place) in (argument if isinstance(argument, list) else [argument]):
            return name
    return ""


def read_places(op: Op, output: int | None = None) -> list[int]:
    """The inputs whose elements the op reads; for one output of a foreach op, only those beside it in the lists."""
    places = [place for place, flags in enumerate(op.input_flags) if OperandFlag.READ in flags]
    if output is None or not any(mark in op.name for mark in ("._foreach_", "._fused_", "._amp_foreach_")):
        return places
    lists = [argument for argument in op.arguments.values() if isinstance(argument, list)]
    lanes = {
        item.position: lane for items in lists for lane, item in enumerate(items) if isinstance(item, TensorArgument)
    }
    made = op.outputs[output]
    same_place = (
        p for p, value in enumerate(op.inputs) if (value.storage, value.offset) == (made.storage, made.offset)
    )
    lane = lanes.get(next(same_place, -1), output)
    return [place for place in places if lanes.get(place, lane) == lane]


@dataclass(frozen=True)
class Link:
    """An output element depends on the operand elements that agree with it outside the mixed dims."""

    operand_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    aligned_operand: tuple[int, ...]  # both shapes, padded with 1 to the same rank
    aligned_output: tuple[int, ...]
    mixed: tuple[int, ...] = ()

    def back(self, mask: Mask) -> Mask:
        return self._carry(mask, self.aligned_output, self.aligned_operand, self.operand_shape)

    def forward(self, mask: Mask) -> Mask:
        return self._carry(mask, self.aligned_operand, self.aligned_output, self.output_shape)

    def _carry(self, mask: Mask, source: tuple[int, ...], target: tuple[int, ...], shape: tuple[int, ...]) -> Mask:
        if mask is None or np.prod(shape, dtype=float) > MAX_ELEMENTS:
            return None
        merged = tuple(dim for dim, size in enumerate(target) if size == 1 or dim in self.mixed)
        return np.broadcast_to(mask.reshape(source).any(axis=merged, keepdims=True), target).reshape(shape)


def link(op: Op, place: int, output: int, kind: int) -> Link | None:
    """None when any output element may depend on any element of the operand."""
    operand, made, facts = op.inputs[place].shape, op.outputs[output].shape, op.operator.facts
    name = argument_name(op, place)
    is_addend, is_unreduced_loss = facts.has_addend and name == "self", facts.elementwise_loss and bool(made)
    keeps_infs_apart = facts.softmax and facts.in_log_space and kind != NAN
    if "pointwise" in op.operator.traits or is_addend or is_unreduced_loss or keeps_infs_apart:
        return _checked(Link(operand, made, (1,) * (len(made) - len(operand)) + operand, made))
    if facts.matmul:
        inner = len(made) - (2 if name in ("mat2", "batch2") else 1)
        return _checked(Link(operand, made, operand, made, (inner,)))
    if facts.along_dim and operand and (dims := _dims(op.arguments.get("dim"), len(operand))):
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(operand))
        return _checked(Link(operand, made, operand, made if len(made) == len(operand) else kept, dims))
    return None


def picked_by_targets(step: Step, op: Op, place: int, wanted: Mask) -> Mask:
    """The log-probabilities that `nll_loss` reads for the wanted outputs, if its targets were saved."""
    if not op.operator.facts.picks_targets or argument_name(op, place) != "self":
        return None
    scores, targets = op.inputs[place], saved_array(step, op.inputs[place + 1])
    if targets is None or not targets.ndim or len(scores.shape) < 2 or scores.layout.numel > MAX_ELEMENTS:
        return None
    counts = (targets != op.arguments.get("ignore_index")) & (True if wanted is None else wanted)
    classes = np.arange(scores.shape[1]).reshape(-1, *(1,) * (targets.ndim - 1))
    return np.asarray((targets[:, None] == classes) & counts[:, None])


def _dims(given: Any, rank: int) -> tuple[int, ...]:
    return tuple(dim % rank for dim in (given if isinstance(given, list) else [given]) if isinstance(dim, int))


def _checked(candidate: Link) -> Link | None:
    operand, output = candidate.aligned_operand, candidate.aligned_output
    if len(operand) != len(output) or np.prod(output) != np.prod(candidate.output_shape):
        return None
    pairs = enumerate(zip(operand, output, strict=True))
    fits = all(dim in candidate.mixed or size in (1, full) for dim, (size, full) in pairs)
    return candidate if fits else None
