"""Walks back from a bad value to where it began, and keeps the graph of what it passed."""

import heapq
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

import numpy as np

from analyzer.findings.first_bad import numbers
from analyzer.findings.first_bad.collectives import Collectives
from analyzer.findings.first_bad.masks import Mask, both, is_empty, positions, read_places
from analyzer.findings.first_bad.operands import bad_scalars, explain
from analyzer.findings.first_bad.scan import INF, LARGE, NAN, each_kind, kinds_of
from analyzer.findings.first_bad.writers import Write, Writers
from analyzer.model import Op, Value
from analyzer.run import Run
from analyzer.step import Step
from recorder.tracefile.schema import OperandFlag, OpFlag, ValueFlag


class Origin(Enum):
    COMPUTED = auto()  # from operands that were not bad
    LITERAL = auto()
    EXPECTED = auto()
    OUTSIDE = auto()
    UNWRITTEN = auto()
    LOST = auto()  # in a step or on a rank that the trace lacks


@dataclass(eq=False)
class Carrier:
    """An op's output that holds a bad kind on the way to a harm; or a value that no op made, with its reader."""

    op: Op | None  # None only for a marked value that no op touched
    value: Value
    kind: int
    output: int | None  # None when the op only reads the value
    mask: Mask = None
    origin: Origin | None = None
    born_at: Mask = None
    missing_ranks: tuple[int, ...] = ()
    upstream: dict["Carrier", None] = field(default_factory=dict)  # an ordered set

    @property
    def order(self) -> tuple[int, int, int]:
        return (self.op.step, self.op.index, self.op.rank) if self.op else (self.value.step, 1 << 62, 0)


class Flow:
    def __init__(self, run: Run, above: float | None) -> None:
        self.run = run
        self.above = above
        self.writers = {rank: Writers(trace) for rank, trace in run.traces.items()}
        self.carriers: dict[tuple[object, ...], Carrier] = {}
        self._collectives = Collectives(run)
        self._queue: list[tuple[int, int, int, Carrier]] = []
        self._queued: set[Carrier] = set()
        self._ties = count()

    def step_of(self, op: Op) -> Step:
        return self.run.trace(op.rank).step(op.step)

    def trace_back(self, ranks: dict[Value, int]) -> dict[Value, list[Carrier]]:
        """For each value, given with its rank: what wrote its bad elements, with everything behind that explored."""
        ends: dict[Value, list[Carrier]] = {value: [] for value in ranks}
        for value, rank in ranks.items():
            for kind in each_kind(kinds_of(value, self.above)):
                ends[value] += self._behind(rank, value, kind, None, None)
        while self._queue:
            carrier = heapq.heappop(self._queue)[-1]  # latest first, so that its mask is whole when it is explored
            self._queued.discard(carrier)
            self._explore(carrier)
        return ends

    def _behind(self, rank: int, value: Value, kind: int, mask: Mask, reader: Op | None) -> list[Carrier]:
        mask = both(mask, positions(self.run.trace(rank).step(value.step), value, kind))
        if is_empty(mask):
            return []
        found, unwritten = [], None
        for write, elements in self.writers[rank].of(value, mask):
            if not isinstance(write, Write):
                unwritten = Origin.OUTSIDE if write == "outside" else Origin.LOST
            elif write.value.flags & ValueFlag.UNWRITTEN:
                unwritten = Origin.UNWRITTEN
            elif self._may_hold(write, value, kind, elements):
                found.append(self._carrier(write, kind, elements))
        # Without positions, elements that no op wrote are suspects only if no write holds the kind.
        if not found or (unwritten and mask is not None):
            found.append(self._unmade(rank, value, kind, reader, unwritten or Origin.OUTSIDE))
        return found

    def _may_hold(self, write: Write, value: Value, kind: int, elements: Mask) -> bool:
        made = write.value
        if made.summary is None or made.dtype != value.dtype:
            return made.summary is None or bool(kinds_of(made, self.above))
        held = positions(self.step_of(write.op), made, kind)
        return bool(kinds_of(made, self.above) & kind) and not is_empty(both(elements, held))

    def _carrier(self, write: Write, kind: int, mask: Mask) -> Carrier:
        op = write.op
        key = (op.rank, op.step, op.index, write.output, kind)
        carrier = self.carriers.get(key)
        if carrier is None:
            carrier = self.carriers[key] = Carrier(op, write.value, kind, write.output, mask)
        elif carrier.mask is None or (mask is not None and not (mask & ~carrier.mask).any()):
            return carrier
        else:
            carrier.mask = None if mask is None else np.asarray(carrier.mask | mask)
        if carrier not in self._queued:
            self._queued.add(carrier)
            heapq.heappush(self._queue, (-op.step, -op.index, next(self._ties), carrier))
        return carrier

    def _unmade(self, rank: int, value: Value, kind: int, reader: Op | None, origin: Origin) -> Carrier:
        """The carrier of a value that no recorded op made, named after the earliest op on the way to read it."""
        step = self.run.trace(rank).step(value.step)
        takers = _ops_taking(step, value)
        lifted = next((op for op in takers[:1] if op.operator.family == "lift_fresh"), None)
        reader = lifted or reader or next((op for op in takers if "view" not in op.operator.traits), None)
        key = (rank, "unmade", value.storage, kind)
        carrier = self.carriers.setdefault(key, Carrier(reader, value, kind, None, origin=origin))
        if reader and (carrier.op is None or (reader.step, reader.index) < carrier.order[:2]):
            carrier.op, carrier.value = reader, value
        is_number = lifted is not None and lifted.inputs[0].layout.numel == 1
        if lifted and (is_number or numbers.spells_out(lifted, kind)):  # `torch.tensor(inf)`, `x[i] = -inf`
            carrier.origin = None if is_number and self._follow_number(carrier, lifted, kind) else Origin.LITERAL
        if lifted and lifted.flags & OpFlag.EXPECTED:
            carrier.origin = Origin.EXPECTED
        return carrier

    def _explore(self, carrier: Carrier) -> None:
        op, output, kind = carrier.op, carrier.output, carrier.kind
        assert op is not None and output is not None
        if "collective" in op.operator.traits and op.operator.family != "wait_tensor":
            self._explore_collective(carrier, op)
            return
        explanation = explain(self.step_of(op), op, output, kind, carrier.mask, self.above)
        for place, operand_kind, elements in explanation.followed:
            carrier.upstream.update(dict.fromkeys(self._behind(op.rank, op.inputs[place], operand_kind, elements, op)))
        scalars = bad_scalars(op, self.above) & (LARGE if kind == LARGE else INF if kind & INF else INF | NAN)
        came_back = any(self._follow_number(carrier, op, each) for each in each_kind(scalars))
        is_turn = kind == NAN and any(each.kind != NAN for each in carrier.upstream)
        if op.flags & OpFlag.EXPECTED and (explanation.is_born or is_turn):
            carrier.origin = Origin.EXPECTED
        elif (explanation.is_born and not came_back) or not carrier.upstream:
            is_literal = scalars & (NAN if kind == NAN else scalars) and (kind != LARGE or _only_places(op))
            carrier.origin, carrier.born_at = Origin.LITERAL if is_literal else Origin.COMPUTED, explanation.born_at

    def _follow_number(self, carrier: Carrier, op: Op, kind: int) -> bool:
        item = numbers.item_behind(self.run.trace(op.rank), op, kind, self.above)
        for held in each_kind(kinds_of(item.inputs[0], self.above)) if item else ():
            assert item is not None
            carrier.upstream.update(dict.fromkeys(self._behind(op.rank, item.inputs[0], held, None, item)))
        return item is not None

    def _explore_collective(self, carrier: Carrier, op: Op) -> None:
        counterparts, missing = self._collectives.counterparts(op)
        given = [(each, each.inputs[place]) for each in counterparts for place in read_places(each)]
        for able in (carrier.kind, INF if carrier.kind == NAN else 0, LARGE):
            for each, value in given:
                for kind in each_kind(kinds_of(value, self.above) & able):
                    carrier.upstream.update(dict.fromkeys(self._behind(each.rank, value, kind, None, each)))
            if carrier.upstream:
                return
        carrier.origin, carrier.missing_ranks = Origin.LOST if missing else Origin.COMPUTED, tuple(missing)


def _only_places(op: Op) -> bool:
    """Whether a large number among the op's arguments is a mask's fill, rather than a factor that blew a value up."""
    operands = [op.inputs[place].summary for place in read_places(op)]
    is_switch = all(summary and {summary.min, summary.max} <= {0.0, 1.0} for summary in operands)
    return "moves" in op.operator.traits or is_switch


def _ops_taking(step: Step, value: Value) -> list[Op]:
    """The first few ops of the step that take the value's storage."""
    of_storage = step.column("values", "storage")[step.column("operands", "value")] == value.storage
    only_overwrites = (
        step.column("operands", "flags") & int(OperandFlag.READ | OperandFlag.WRITTEN) == OperandFlag.WRITTEN
    )
    indices = np.unique(step.operand_ops[of_storage & ~step.operand_is_output & ~only_overwrites])
    return [step.op(index) for index in indices[:8].tolist()]
