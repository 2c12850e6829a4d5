"""Walks back from a bad value to where it began, and keeps the graph of what it passed."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from itertools import count
from operator import or_

import numpy as np

from analyzer.dataflow.index import dataflow
from analyzer.dataflow.regions import Mask, both, is_empty
from analyzer.dataflow.writers import Write, Writers
from analyzer.findings.first_bad import numbers
from analyzer.findings.first_bad.backward import recomputed_from
from analyzer.findings.first_bad.collectives import Collectives, sent_for
from analyzer.findings.first_bad.masks import is_uniform, positions, read_places
from analyzer.findings.first_bad.meetings import births_behind, value_at
from analyzer.findings.first_bad.repeats import Explanations
from analyzer.findings.first_bad.scan import INF, LARGE, NAN, each_kind, kinds_of
from analyzer.reading.model import Op, Value
from analyzer.reading.run import Run
from analyzer.reading.step import Step
from recorder.tracefile.schema import OperandFlag, OpFlag, ValueFlag

_MAX_BYTE_MOVES = 64


class Origin(Enum):
    COMPUTED = auto()  # from operands that were not bad
    LITERAL = auto()
    EXPECTED = auto()
    OUTSIDE = auto()
    UNWRITTEN = auto()
    LOST = auto()  # in a step or on a rank that the trace lacks


@dataclass(eq=False, slots=True)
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
    came_back: bool = False  # from a tensor, by way of Python or NumPy
    is_last_kept: bool = False  # the way goes on through steps that the trace lacks
    is_vague: bool = False  # whole operands were followed, so some of what is upstream may not reach the harm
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
        self._explanations = Explanations(above)
        self._queue: list[tuple[int, int, int, Carrier]] = []
        self._queued: set[Carrier] = set()
        self._ties = count()

    def step_of(self, op: Op) -> Step:
        return self.run.traces[op.rank].step(op.step)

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
            elif ValueFlag.UNWRITTEN in write.value.flags:
                unwritten = Origin.UNWRITTEN
            elif self._may_hold(write, value, kind, elements):
                found.append(self._carrier(self._first_run_of(write), kind, elements))
        # Without positions, elements that no op wrote are suspects only if no write holds the kind.
        if not found or (unwritten and mask is not None):
            earlier = self._born_earlier(rank, value, kind, is_lost=unwritten is Origin.LOST)
            found += earlier or [self._unmade(rank, value, kind, reader, unwritten or Origin.OUTSIDE)]
        return found

    def _born_earlier(self, rank: int, value: Value, kind: int, *, is_lost: bool) -> list[Carrier]:
        """Follows the recorder's own note of where it began: past steps that were not kept, or to a `torch.tensor`."""
        trace, found = self.run.trace(rank), []
        for birth in births_behind(trace.step(value.step), value, is_nan=kind == NAN):
            is_lifted = trace.texts.operator(birth["operator"]).facts.lifts
            if (is_lost or is_lifted) and kind != LARGE and (born := value_at(trace, birth)) is not None:
                reader = trace.step(born.step).op(birth["op"]) if birth["op"] >= 0 else None
                for own_kind in each_kind(kinds_of(born, self.above) & (NAN if birth["is_nan"] else INF)):
                    found += self._behind(rank, born, own_kind, None, reader)
        for carrier in found if is_lost else ():
            carrier.is_last_kept = True
        return found

    def _first_run_of(self, write: Write) -> Write:
        """Checkpointing runs a forward op again in the backward pass."""
        original = recomputed_from(self.step_of(write.op), write.op)
        return Write(original, write.output) if original else write

    def _may_hold(self, write: Write, value: Value, kind: int, elements: Mask) -> bool:
        made = write.value
        if made.summary is None or not _is_float(made):
            return made.summary is None or (kind != LARGE and self._was_float(write))
        if made.dtype != value.dtype:
            return bool(kinds_of(made, self.above))
        if (made.step, made.index) == (value.step, value.index):  # `_behind` has checked its positions
            return bool(kinds_of(made, self.above) & kind)
        held = positions(self.step_of(write.op), made, kind)
        return bool(kinds_of(made, self.above) & kind) and not is_empty(both(elements, held))

    def _was_float(self, write: Write) -> bool:
        """Whether it moved the bytes of floats that held an inf or a nan."""
        pending, seen = [write], {write}
        while pending and len(seen) < _MAX_BYTE_MOVES:
            for earlier in self._byte_sources(pending.pop()):
                if earlier.value.kinds:
                    return True
                if earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
        return False

    def _byte_sources(self, write: Write) -> Iterator[Write]:
        op = write.op
        for value in (op.inputs[place] for place in read_places(op) if _moves_bytes(op)):
            writes = self.writers[op.rank].of(value, None) if value.dtype == write.value.dtype else ()
            yield from (earlier for earlier, _ in writes if isinstance(earlier, Write))

    def _carrier(self, write: Write, kind: int, mask: Mask) -> Carrier:
        op = write.op
        key = (op.rank, op.step, op.index, write.output, kind)
        carrier = self.carriers.get(key)
        if carrier is None:
            carrier = self.carriers[key] = Carrier(op, write.value, kind, write.output, mask)
        elif carrier.mask is None or carrier.mask is mask or (mask is not None and not (mask & ~carrier.mask).any()):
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
        lifted = lifted_by(step, value)
        reader = lifted or reader or next((op for op in takers if "view" not in op.operator.traits), None)
        reader = reader and self._forward_reader(reader, value)
        key = (rank, "unmade", value.storage, kind)
        carrier = self.carriers.setdefault(key, Carrier(reader, value, kind, None, origin=origin))
        if reader and (carrier.op is None or (reader.step, reader.index) < carrier.order[:2]):
            carrier.op, carrier.value = reader, value
        if lifted:
            carrier.origin = self._origin_of_lifted(carrier, lifted, origin)
        if lifted and lifted.flags & OpFlag.EXPECTED:
            carrier.origin = Origin.EXPECTED
        return carrier

    def _forward_reader(self, reader: Op, value: Value) -> Op:
        """A backward op reads what its forward op saved, so that one read it first."""
        forward = self.run.trace(reader.rank).forward_op(reader.step, reader.node_index)
        return forward if forward and any(each.storage == value.storage for each in forward.inputs) else reader

    def _origin_of_lifted(self, carrier: Carrier, lifted: Op, otherwise: Origin) -> Origin | None:
        """For a tensor made of Python or NumPy data, as in `torch.tensor(inf)` or `x[i] = -inf`."""
        if lifted.inputs[0].layout.numel == 1:
            return None if self._follow_number(carrier, lifted, carrier.kind) else Origin.LITERAL
        if numbers.is_constant(self.step_of(lifted), lifted, carrier.kind):
            return Origin.LITERAL
        source = numbers.array_behind(self.step_of(lifted), lifted, carrier.kind)
        return None if self._follow_round_trip(carrier, lifted, source) else otherwise

    def _explore(self, carrier: Carrier) -> None:
        op, output, kind = carrier.op, carrier.output, carrier.kind
        assert op is not None and output is not None
        if "collective" in op.operator.traits and op.operator.facts.role != "wait":
            self._explore_collective(carrier, op, output)
            return
        if not _is_float(carrier.value) and _moves_bytes(op):
            self._explore_bytes(carrier, Write(op, output))
            return
        explanation, scalars = self._explanations.of(self.step_of(op), op, output, kind, carrier.mask)
        for place, operand_kind, elements in explanation.followed:
            if elements is None and ("moves" in op.operator.traits or not is_uniform(op.inputs[place], operand_kind)):
                carrier.is_vague = True
            carrier.upstream.update(dict.fromkeys(self._behind(op.rank, op.inputs[place], operand_kind, elements, op)))
        scalars &= LARGE if kind == LARGE else INF if kind & INF else INF | NAN
        came_back = bool(scalars) and any(self._follow_number(carrier, op, each) for each in each_kind(scalars))
        if OpFlag.EXPECTED in op.flags and (explanation.is_born or _turns_into_nan(carrier)):
            carrier.origin = Origin.EXPECTED
        elif (explanation.is_born and not came_back) or not (carrier.upstream or explanation.is_absent):
            is_literal = scalars & (NAN if kind == NAN else scalars) and (kind != LARGE or _only_places(op))
            carrier.origin, carrier.born_at = Origin.LITERAL if is_literal else Origin.COMPUTED, explanation.born_at

    def _explore_bytes(self, carrier: Carrier, write: Write) -> None:
        """Summaries of bytes show no inf or nan, so they are followed until they are floats again."""
        carrier.is_vague = True
        for earlier in self._byte_sources(write):
            if earlier.value.kinds & carrier.kind or (not _is_float(earlier.value) and self._was_float(earlier)):
                carrier.upstream[self._carrier(earlier, carrier.kind, None)] = None

    def _follow_number(self, carrier: Carrier, op: Op, kind: int) -> bool:
        # A built-in node takes the number that its forward op was given.
        forward = None if op.flags & OpFlag.OWN_STACK else self.run.trace(op.rank).forward_op(op.step, op.node_index)
        source = numbers.number_behind(self.run.trace(op.rank), forward or op, kind, self.above)
        return self._follow_round_trip(carrier, op, source)

    def _follow_round_trip(self, carrier: Carrier, op: Op, source: Value | None) -> bool:
        if source is None:
            return False
        carrier.came_back = True
        for held in each_kind(kinds_of(source, self.above)):
            carrier.upstream.update(dict.fromkeys(self._behind(op.rank, source, held, None, None)))
        return True

    def _explore_collective(self, carrier: Carrier, op: Op, output: int) -> None:
        counterparts, wanted = self._collectives.counterparts(op), carrier.mask
        if wanted is None and carrier.value.layout.numel == 1:
            wanted = np.ones(carrier.value.shape, bool)
        ranks, senders = list(counterparts), [each for each in counterparts.values() if each]
        missing = tuple(rank for rank, each in counterparts.items() if each is None)
        kinds = [carrier.kind, INF if carrier.kind == NAN else 0, LARGE]
        routes = [(each, route) for each in senders if (route := sent_for(op, output, wanted, each, ranks)) is not None]
        is_routed = len(routes) == len(senders)
        if is_routed and self._follow_senders(carrier, kinds, routes):
            return
        if carrier.kind == NAN and _infs_may_cancel(senders):
            kinds[0] |= INF
        # The result itself is not measured, so the wanted elements may include good ones.
        routes = [(each, dict.fromkeys(read_places(each))) for each in senders]
        if not (is_routed and missing) and self._follow_senders(carrier, kinds, routes):
            carrier.is_vague = True
        else:
            carrier.origin, carrier.missing_ranks = Origin.LOST if missing else Origin.COMPUTED, missing

    def _follow_senders(self, carrier: Carrier, kinds: list[int], routes: list[tuple[Op, dict[int, Mask]]]) -> bool:
        """Follows the first of the `kinds` that any of them has sent."""
        sent = [(sender, sender.inputs[place], mask) for sender, route in routes for place, mask in route.items()]
        for able in kinds:
            found: list[Carrier] = []
            for sender, value, mask in sent:
                for kind in each_kind(kinds_of(value, self.above) & able):
                    found += self._behind(sender.rank, value, kind, mask, sender)
            if found:
                carrier.upstream.update(dict.fromkeys(found))
                return True
        return False


def _infs_may_cancel(senders: list[Op]) -> bool:
    sent = (op.inputs[place].kinds for op in senders if op.operator.facts.combines for place in read_places(op))
    return reduce(or_, sent, 0) & INF == INF


def _turns_into_nan(carrier: Carrier) -> bool:
    return carrier.kind == NAN and any(each.kind != NAN for each in carrier.upstream)


def _is_float(value: Value) -> bool:
    return "int" not in value.dtype and value.dtype != "bool"


def _moves_bytes(op: Op) -> bool:
    is_move = "moves" in op.operator.traits or op.operator.facts.copies
    return is_move and not any(_is_float(op.inputs[place]) for place in read_places(op))


def _only_places(op: Op) -> bool:
    """Whether a large number among the op's arguments is a mask's fill, rather than a factor that blew a value up."""
    operands = [op.inputs[place].summary for place in read_places(op)]
    is_switch = all(summary and {summary.min, summary.max} <= {0.0, 1.0} for summary in operands)
    return "moves" in op.operator.traits or is_switch


def lifted_by(step: Step, value: Value) -> Op | None:
    """The op with which the step built the value from Python or NumPy data."""
    return next((op for op in _ops_taking(step, value)[:1] if op.operator.facts.lifts), None)


def _ops_taking(step: Step, value: Value) -> list[Op]:
    """The first few ops of the step that take the value's storage."""
    uses = dataflow(step).inputs(value.storage)
    only_overwrites = uses.flags & int(OperandFlag.READ | OperandFlag.WRITTEN) == OperandFlag.WRITTEN
    indices = np.unique(uses.ops[~only_overwrites])
    return [step.op(index) for index in indices[:8].tolist()]
