"""One op in full."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzer.dataflow.index import data_of, dataflow, producer
from analyzer.errors import AnalysisError
from analyzer.reading.model import Op, Value
from analyzer.reading.run import Run
from analyzer.reading.saved import saved_array
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import NO_ROW, OperandFlag, Role, ValueFlag, sample_positions

_BINS = 12
_CONTEXT_LINES = 2
_STEPS_SEARCHED = 4  # for the producer of an input that this step did not make


@dataclass(frozen=True)
class Histogram:
    """Of the finite elements; of their magnitudes, if they are complex."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    label: str  # "input0", "output1": also its key in an exported file
    value: Value
    name: str | None
    producer: Op | None  # of an input: the op that wrote its data
    consumers: tuple[Op, ...]  # of an output: the ops of its step that read its data
    samples: tuple[tuple[tuple[int, ...], float], ...]  # index and element
    saved: NDArray[Any] | None = field(repr=False, compare=False)
    histogram: Histogram | None


@dataclass(frozen=True)
class OpDetails:
    op: Op
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    forward_op: Op | None  # of a backward op
    source: tuple[tuple[int, str], ...]  # the lines around its location
    witnesses: tuple[dict[str, Any], ...] = field(compare=False)
    gaps: tuple[str, ...]

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {operand.label: operand.saved for operand in self.inputs + self.outputs if operand.saved is not None}


def choose_op(run: Run, op_id: str | None = None, rank: int | None = None) -> Op:
    """The op with this id; by default the culprit."""
    trace = run.trace(rank)
    if op_id is not None:
        return trace.op(op_id)
    from analyzer.findings.first_bad import first_bad

    found = first_bad(run)
    if found.culprit is None:
        raise AnalysisError(
            f"no culprit (first-bad says {found.verdict}); name an op as STEP:INDEX, as `ops` lists them"
        )
    return found.culprit.op


def show(trace: Trace, op_id: str) -> OpDetails:
    op = trace.op(op_id)
    step = trace.step(op.step)
    inputs = (
        _operand(trace, f"input{position}", value, input_producer(trace, value, op.index), ())
        for position, value in enumerate(op.inputs)
    )
    outputs = (
        _operand(trace, f"output{position}", value, None, _consumers(step, value, op.index))
        for position, value in enumerate(op.outputs)
    )
    witnesses = tuple(note.facts for note in step.notes("witness", op.index))
    return OpDetails(
        op,
        tuple(inputs),
        tuple(outputs),
        trace.forward_op(op.step, op.node_index),
        _source(trace, op),
        witnesses,
        trace.gaps,
    )


def _operand(trace: Trace, label: str, value: Value, producer: Op | None, consumers: tuple[Op, ...]) -> Operand:
    step = trace.step(value.step)
    saved = saved_array(step, value)
    histogram = None if saved is None else _histogram(saved)
    samples = tuple(_samples(value)) if trace.options.get("keep_data", True) else ()
    return Operand(label, value, _name(step, value), producer, consumers, samples, saved, histogram)


def _name(step: Step, value: Value) -> str | None:
    rows = np.flatnonzero(step.column("marks", "value") == value.index).tolist()
    names = (
        f"{mark.name}.grad" if mark.role == Role.GRADIENT else mark.name for mark in map(step.mark, rows) if mark.name
    )
    given = (note.facts["name"] for note in step.notes("name") if note.facts["value"] == value.index)
    sharing = dataflow(step).values_in(value.storage)
    bases = (f"{step.value(index).name} (a view)" for index in sharing[step.column("values", "name")[sharing] != 0])
    return next(given, None) or value.name or next(names, None) or next(bases, None)


def input_producer(trace: Trace, value: Value, before: int) -> Op | None:
    """The op that wrote the data of a value which op `before` of its step reads."""
    if value.flags & ValueFlag.OUTSIDE:
        return None
    step = trace.step(value.step)
    numbers = trace.step_numbers[: trace.step_numbers.index(step.number) + 1]
    for searched in map(trace.step, reversed(numbers[-_STEPS_SEARCHED:])):
        if (writer := dataflow(searched).writer(data_of(value))) != NO_ROW:
            return searched.op(writer)
    maker = producer(step, value)  # as for `empty`, which writes nothing
    return maker if maker and maker.index < before else None


def _consumers(step: Step, value: Value, after: int) -> tuple[Op, ...]:
    reads = dataflow(step).inputs(value.storage, OperandFlag.READ)
    return tuple(map(step.op, np.unique(reads.ops[(reads.data == data_of(value)) & (reads.ops > after)]).tolist()))


def _samples(value: Value) -> Iterator[tuple[tuple[int, ...], float]]:
    layout = value.layout
    if value.summary and value.ordered and layout.numel and layout.strides is not None and "complex" not in value.dtype:
        for position, sample in dict(zip(sample_positions(layout.numel), value.summary.samples, strict=True)).items():
            yield tuple(map(int, np.unravel_index(position, layout.shape))), sample


def _histogram(array: NDArray[Any]) -> Histogram | None:
    numbers = (np.abs(array) if np.iscomplexobj(array) else array)[np.isfinite(array)].astype(np.float64)
    if not numbers.size:
        return None
    low, high = numbers.min(), numbers.max()
    shares = np.linspace(0, 1, min(_BINS, math.isqrt(numbers.size)) + 1)
    edges = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))  # `high - low` could overflow
    edges = edges if len(edges) > 1 else np.array([low, high])
    return Histogram(tuple(edges.tolist()), tuple(np.histogram(numbers, edges)[0].tolist()))


def _source(trace: Trace, op: Op) -> tuple[tuple[int, str], ...]:
    frame = op.location
    if frame is None:
        return ()
    lines = trace.source(frame.file) or ({frame.line: frame.code} if frame.code else {})
    around = range(frame.line - _CONTEXT_LINES, frame.line + _CONTEXT_LINES + 1)
    return tuple((number, lines[number].rstrip()) for number in around if number in lines)
