"""Gathers from a trace all that is needed to run an op again. Needs no torch."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import OperandFlag, OpFlag, ValueFlag

ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32", "complex32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
MAX_ELEMENTS = 1 << 31


class CannotReplay(Exception):
    """The message says why, and what would make it possible."""


@dataclass(frozen=True)
class Input:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data: bytes = field(repr=False)  # from the first element to the last
    on_host: bool = True
    conj: bool = False
    neg: bool = False


@dataclass(frozen=True)
class Recipe:
    op: Op
    inputs: tuple[Input, ...]  # an input that is passed twice is the same object twice
    generator_state: bytes | None = field(repr=False)
    witness: dict[str, Any] | None = None  # set if the inputs are only this one element of the real ones

    @property
    def grad_enabled(self) -> bool:
        return bool(self.op.flags & OpFlag.GRAD_ENABLED)

    @property
    def device(self) -> str:
        """The type of the device that it was recorded on."""
        devices = (value.layout.device.partition(":")[0] for value in self.op.outputs + self.op.inputs)
        return next((device for device in devices if device != "cpu"), "cpu")


def recipe_for(trace: Trace, op: Op) -> Recipe:
    step = trace.step(op.step)
    for value in op.inputs:
        _check_layout(value)
    read = {value.index for value, flags in zip(op.inputs, op.input_flags, strict=True) if flags & OperandFlag.READ}
    inputs = {value.index: _input(step, value, value.index in read) for value in op.inputs}
    state = next((note.data() for note in step.notes("generator", op.index)), None)
    found = tuple(filter(None, (inputs[value.index] for value in op.inputs)))
    if len(found) == len(op.inputs):
        return Recipe(op, found, state)
    if recipe := _from_witness(step, op):
        return recipe
    missing = [f"input{position}" for position, value in enumerate(op.inputs) if inputs[value.index] is None]
    option = f"`save_ops=[{op.operator.short_name!r}]`"
    if trace.options.get("keep_data") is False:
        option += " and without `keep_data=False`"
    elif any(value.kinds for value in op.outputs):
        option += " or a larger `tensor_budget`"
    raise CannotReplay(f"the trace does not hold {', '.join(missing[:4])} whole; record again with {option}")


def _check_layout(value: Value) -> None:
    layout = value.layout
    if layout.strides is None or layout.dtype not in ITEM_SIZES:
        raise CannotReplay(f"an input is a {layout.kind} {layout.dtype} tensor, which cannot be rebuilt")
    sizes_fit = all(type(size) is int and 0 <= size <= MAX_ELEMENTS for size in (*layout.shape, *layout.strides))
    if len(layout.shape) != len(layout.strides) or not sizes_fit or layout.numel > MAX_ELEMENTS:
        raise CannotReplay(f"the shape or strides of value {value.id} are malformed or too large")


def _input(step: Step, value: Value, is_read: bool) -> Input | None:
    layout, note = value.layout, step.note_about_value("tensor", value.index)
    packed = tuple(math.prod(layout.shape[axis + 1 :]) for axis in range(len(layout.shape)))
    strides = packed if note and note.facts["form"] == "packed" else layout.strides or packed
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, strides, strict=True))
    size = (last + 1) * ITEM_SIZES[layout.dtype] if layout.numel else 0
    if note is None and size and is_read and not value.flags & ValueFlag.UNWRITTEN:
        return None
    if last >= MAX_ELEMENTS:
        raise CannotReplay(f"value {value.id} spans too much memory to rebuild")
    data = note.data() if note else bytes(size)
    if len(data) < size:
        raise CannotReplay(f"value {value.id} was saved with {len(data):,} bytes, but its shape needs {size:,}")
    return Input(layout.dtype, layout.shape, strides, data[:size], layout.device == "cpu", layout.conj, layout.neg)


def _from_witness(step: Step, op: Op) -> Recipe | None:
    """Where the tensors were over the budget, a pointwise op can still be run on the one element that was kept."""
    if "pointwise" not in op.operator.traits or "random" in op.operator.traits:
        return None
    for note in step.notes("witness", op.index):
        known = (found for found in note.facts["operands"] if found.get("number") is not None)
        numbers = {found["input"]: float(found["number"]) for found in known}
        inputs = tuple(filter(None, (_element(value, numbers.get(at)) for at, value in enumerate(op.inputs))))
        if len(inputs) == len(op.inputs):
            return Recipe(op, inputs, None, note.facts)
    return None


def _element(value: Value, number: float | None) -> Input | None:
    if number is None or value.dtype.startswith(("float8", "complex")):
        return None
    if value.dtype == "bfloat16":
        data = np.array(number, "<f4").tobytes()[2:]
    else:
        data = np.array(number).astype(value.dtype).tobytes()
    ones = (1,) * len(value.shape)  # a tensor with no dimensions promotes differently
    return Input(value.dtype, ones, ones, data, value.layout.device == "cpu")
