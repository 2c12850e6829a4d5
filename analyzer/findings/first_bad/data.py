"""Which batch the culprit worked on, and which of its samples."""

from dataclasses import replace
from typing import Any

import numpy as np

from analyzer.dataflow.regions import both
from analyzer.findings.first_bad.answer import Data, Harm
from analyzer.findings.first_bad.flow import Carrier
from analyzer.findings.first_bad.masks import argument_name, positions, read_places
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import MarkFlag, Role

_MAX_SAMPLES = 8  # with more bad rows than that, or than half, it is not the samples


def data_of_watched(trace: Trace, harm: Harm) -> Data:
    """A watched run has found it by replaying parts of the batch."""
    notes = (note.facts for note in trace.notes("samples") if note.facts["step"] == harm.step)
    return next((_data(facts, facts["samples"]) for facts in notes), Data())


def data_of(trace: Trace, harm: Harm, path: list[Carrier]) -> Data:
    """`path` leads from the culprit to the harm."""
    culprit = path[0].op
    assert culprit is not None
    if culprit.phase == "optimizer":
        return Data()
    step = trace.step(culprit.step)
    found = data_of_watched(trace, harm)
    if not found.samples:
        by_rows = _by_rows(trace, step, path)
        found = by_rows if by_rows.batch is not None or harm.met or culprit.step != harm.step else found
    return replace(found, micro_batch=_micro_batch(step, culprit) if culprit.step == harm.step else None)


def _data(facts: dict[str, Any], samples: list[Any]) -> Data:
    return Data(tuple(samples), facts["batch"], facts["epoch"], tuple(facts["indices"]))


def _micro_batch(step: Step, culprit: Op) -> int | None:
    roots = sorted({mark.position for mark in step.marks(Role.ROOT) if not mark.flags & MarkFlag.NESTED})
    stored = [mark.position for mark in step.marks(Role.GRADIENT) if not mark.flags & MarkFlag.BEFORE_UPDATE]
    ends = sorted({end for end in stored if roots and end > roots[0]})  # `autograd.grad` stores no gradient
    return min(sum(end <= culprit.index for end in ends), len(ends) - 1) if len(ends) > 1 else None


def _by_rows(trace: Trace, step: Step, path: list[Carrier]) -> Data:
    """Goes by the first tensor on the path whose rows are still those of a batch. Trainers load a step ahead."""
    steps = [trace.step(step.number - 1), step] if trace.has_step(step.number - 1) else [step]
    batches = [note.facts for each in steps for note in each.notes("batch")]
    on_path = [each for each in path if each.op and (each.op.rank, each.op.step) == (trace.rank, step.number)]
    if not batches or not on_path:
        return Data()
    rows = _Rows(batches)
    for each in steps:
        rows.follow(each, len(each) if each is not step else max(each.order[1] for each in on_path) + 1)
    for carrier in on_path:
        batch, is_by_row = rows.origin_of(carrier.value)
        if batch is not None:
            bad = _bad_rows(step, carrier, len(batch["indices"])) if is_by_row else []
            return _data(batch, [batch["indices"][row] for row in bad])
    return Data()


def _bad_rows(step: Step, carrier: Carrier, size: int) -> list[int]:
    bad = both(carrier.mask, positions(step, carrier.value, carrier.kind))
    rows = [0] if size == 1 else [] if bad is None else np.flatnonzero(bad.reshape(size, -1).any(axis=1)).tolist()
    return rows if len(rows) <= min(_MAX_SAMPLES, max(size // 2, 1)) else []


class _Rows:
    """For each value, the batch that it came from, and whether its first dimension still runs through the samples."""

    def __init__(self, batches: list[dict[str, Any]]) -> None:
        first: dict[object, dict[str, Any]] = {}  # a replay notes a batch once for each of its tensors
        same = [first.setdefault((*_order(batch), *batch["indices"]), batch) for batch in batches]
        self._loaded = {storage: one for batch, one in zip(batches, same, strict=True) for storage in batch["storages"]}
        self._values: dict[tuple[object, ...], tuple[dict[str, Any], bool]] = {}
        self._storages: dict[int, dict[str, Any]] = {}

    def origin_of(self, value: Value) -> tuple[dict[str, Any] | None, bool]:
        if (known := self._values.get(_key(value))) is not None:
            return known
        if batch := self._loaded.get(value.storage):
            return batch, value.shape[:1] == (len(batch["indices"]),)
        return self._storages.get(value.storage), False

    def follow(self, step: Step, stop: int) -> None:
        for op in map(step.op, range(stop)):
            origins = {place: self.origin_of(value) for place, value in enumerate(op.inputs)}
            fed = {place: origin for place, origin in origins.items() if origin[0] is not None}
            latest = max((batch for batch, _ in fed.values() if batch), key=_order, default=None)
            if latest is None or op.phase == "optimizer":
                continue
            size = len(latest["indices"])
            wide = {place: origin for place, origin in fed.items() if _has_rows(op.inputs[place], size)}
            keeps = bool(wide) and all(
                batch is latest and is_by_row and _keeps_rows(op, place) for place, (batch, is_by_row) in wide.items()
            )
            for value in op.outputs:
                if value.storage not in self._loaded or "view" in op.operator.traits:
                    self._values[_key(value)] = latest, keeps and _has_rows(value, size)
                    self._storages[value.storage] = latest


def _key(value: Value) -> tuple[object, ...]:
    return value.storage, value.version, value.offset, value.layout


def _order(batch: dict[str, Any]) -> tuple[int, int]:
    return batch["epoch"], batch["batch"]


def _has_rows(value: Value, size: int) -> bool:
    """Also after `flatten(0, 1)`."""
    return size > 0 and bool(value.shape) and value.shape[0] > 0 and value.shape[0] % size == 0


def _keeps_rows(op: Op, place: int) -> bool:
    facts, traits, operand, name = op.operator.facts, op.operator.traits, op.inputs[place], argument_name(op, place)
    if "view" in traits:
        made = op.outputs[0]
        is_same_start = made.offset == operand.offset or made.shape[:1] == operand.shape[:1]
        return is_same_start and _extent(made) == _extent(operand)
    if place not in read_places(op) or "pointwise" in traits or name in ("indices", "index", "target"):
        return len(operand.shape) == len(op.outputs[0].shape) or "pointwise" not in traits if op.outputs else False
    if facts.matmul:
        return name != "mat2" or len(operand.shape) > 2
    dims = op.arguments.get("dim", op.arguments.get("dims"))
    if dims is not None:
        given = dims if isinstance(dims, list) else [dims]
        return bool(given) and all(isinstance(dim, int) and dim % len(operand.shape) for dim in given)
    return "moves" not in traits and "collective" not in traits


def _extent(value: Value) -> int | None:
    """How much memory its first dimension spans, which a view that keeps the rows leaves as it is."""
    strides = value.layout.strides
    return value.shape[0] * strides[0] if strides else None
