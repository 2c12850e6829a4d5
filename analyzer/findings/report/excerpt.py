"""Chooses the ops that a report holds, and says what part each has in the finding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Literal

from analyzer.findings.first_bad.answer import FirstBad
from analyzer.findings.show import input_producer
from analyzer.reading.model import NO_KIND, Op, Value
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import Kind, Role, ValueFlag

MOST_OPS = 6_000
_MOST_ANCESTORS = 500
_MOST_VALUES = 8

# "born": any other op that made an inf or nan. "harmless": one that `first-bad` lists as that, such as a mask.
Part = Literal["culprit", "parts", "born", "carries", "holds", "harmless", ""]


@dataclass(frozen=True)
class Tensor:
    value: Value
    name: str | None
    producer: str | None = None  # of an input: the id of the op that wrote it


@dataclass(frozen=True)
class Entry:
    op: Op
    part: Part
    inputs: tuple[Tensor, ...]  # of a long list, as a foreach op has, a few: the non-finite ones first
    outputs: tuple[Tensor, ...]
    forward: str | None  # of a backward op: the id of the op that made its node


def excerpt(
    trace: Trace, found: FirstBad, parting: Op | None, cited: Sequence[Op], boxed: Sequence[Op]
) -> dict[str, Entry]:
    """What is cited, what that was made from, and then its surroundings. Whatever is in a box is there too."""
    centre = next(iter(cited if found.culprit or parting else boxed), None)
    ancestors = islice(_ancestors(trace, cited), _MOST_ANCESTORS)
    around = islice(_nearest_first(trace, centre), MOST_OPS)
    ops = {op.id: op for op in chain(cited, ancestors, around, boxed)}
    describer = _Describer(trace, found, parting)
    entries = {op.id: describer.entry(op) for op in sorted(ops.values(), key=lambda op: op.step)}  # one read a step
    return {op_id: entries[op_id] for op_id in ops}


def _ancestors(trace: Trace, ops: Sequence[Op]) -> Iterator[Op]:
    """The producers of all, and then only those of the first op's, as far back as they go."""
    parents = [list(_parents(trace, op)) for op in ops[:_MOST_ANCESTORS]]
    line, seen = parents[0].copy() if parents else [], set()
    yield from islice(chain.from_iterable(parents), _MOST_ANCESTORS // 2)
    for op in line:  # which grows meanwhile
        if op.id not in seen:
            seen.add(op.id)
            yield op
            line += _parents(trace, op)


def _parents(trace: Trace, op: Op) -> Iterator[Op]:
    producers = (input_producer(trace, value, op.index) for value in _shown(op.inputs))
    return filter(None, (*producers, trace.forward_op(op.step, op.node_index)))


def _nearest_first(trace: Trace, centre: Op | None) -> Iterator[Op]:
    """Outward from `centre` in its step, then the steps that led up to it. Those after it only show the damage."""
    middle = centre.step if centre else max(trace.step_numbers, default=0)
    for number in sorted(trace.step_numbers, key=lambda number: (number > middle, abs(number - middle))):
        step = trace.step(number)
        start = centre.index if centre and number == middle else 0
        for distance in range(len(step)):
            yield from (step.op(index) for index in (start + distance, start - distance - 1) if 0 <= index < len(step))


def _shown(values: Sequence[Value]) -> Sequence[Value]:
    return values if len(values) <= _MOST_VALUES else sorted(values, key=lambda value: not value.kinds)[:_MOST_VALUES]


def kinds_in(values: Sequence[Value]) -> Kind:
    kinds = NO_KIND
    for value in values:
        if value.kinds and not value.flags & ValueFlag.UNWRITTEN:
            kinds |= value.kinds
    return kinds


def _makes_nan(op: Op) -> bool:
    return Kind.NAN in kinds_in(op.outputs) and Kind.NAN not in kinds_in(op.inputs)


class _Describer:
    def __init__(self, trace: Trace, found: FirstBad, parting: Op | None) -> None:
        self._trace = trace
        self._names = cache(self._names_in)
        self._harmless_sites = {(source.op.stack, source.op.name) for source in found.harmless}
        marked: list[tuple[Op | None, Part]] = [(op, "born" if _makes_nan(op) else "carries") for op in found.path]
        marked += [(source.op, "born") for source in (*found.others, *found.noticed)]
        marked += [(parting, "parts"), (found.culprit.op if found.culprit else None, "culprit")]
        self._parts = {op.id: part for op, part in marked if op and op.rank == trace.rank}

    def entry(self, op: Op) -> Entry:
        forward = self._trace.forward_op(op.step, op.node_index)
        return Entry(
            op,
            self._parts.get(op.id) or self._part(op),
            tuple(self._tensor(value, input_producer(self._trace, value, op.index)) for value in _shown(op.inputs)),
            tuple(self._tensor(value, None) for value in _shown(op.outputs)),
            forward.id if forward else None,
        )

    def _part(self, op: Op) -> Part:
        made = kinds_in(op.outputs)
        if not made:
            return ""
        is_birth = not kinds_in(op.inputs) or _makes_nan(op)
        if (is_birth or Kind.NAN not in made) and (op.stack, op.name) in self._harmless_sites:
            return "harmless"
        return "born" if is_birth else "holds"

    def _tensor(self, value: Value, producer: Op | None) -> Tensor:
        return Tensor(value, self._names(value.step).get(value.index, value.name), producer.id if producer else None)

    def _names_in(self, number: int) -> dict[int, str]:
        """By value: the names of gradients, and those that `rec.name` gave after the value was made."""
        step = self._trace.step(number)
        marks = step.tuples("marks", "value", "name", rows=step.column("marks", "role") == Role.GRADIENT)
        names = {value: f"{step.texts.name(name)}.grad" for value, name in marks if step.texts.name(name)}
        return names | {note.facts["value"]: note.facts["name"] for note in step.notes("name")}
