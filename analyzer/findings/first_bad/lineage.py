"""Where a culprit's zero or huge operand came from, and since when it grew."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from analyzer.dataflow.writers import Write, Writers
from analyzer.findings.first_bad.masks import read_places
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Mark, Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from analyzer.words import counted, form, number, op_at
from recorder.tracefile.schema import Kind, Role, ValueFlag

_MAX_HOPS = 200
_TINY = 1e-3
_STEPS_SAMPLED = 200
_HELD_ROLES = (Role.PARAMETER, Role.BUFFER, Role.STATE)


class Trail(NamedTuple):
    """The way back to where a property of a value began."""

    value: Value  # the first to have it
    maker: Write | None  # of that value, if one recorded op wrote it
    passed: tuple[Op, ...] = ()

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.passed, self.maker.op) if self.maker else self.passed


def holder(step: Step, value: Value) -> Mark | None:
    """The mark that makes its storage a parameter, a buffer or optimizer state."""
    storages = np.append(step.column("values", "storage"), -1)[step.column("marks", "value")]
    marks = [step.mark(row) for row in np.flatnonzero(storages == value.storage).tolist()]
    return next((mark for role in _HELD_ROLES for mark in marks if mark.role is role), None)


def follow(writers: Writers, value: Value, pick: Callable[[Write], Value | None]) -> Trail:
    """Goes back for as long as `pick` names an operand, but not through a parameter's updates."""
    passed: list[Op] = []
    while (write := writers.last(value)) and len(passed) < _MAX_HOPS and not value.flags & ValueFlag.PARAMETER:
        if (write.op.phase == "optimizer" and write.op.step < value.step) or (operand := pick(write)) is None:
            break
        value = operand
        passed.append(write.op)
    return Trail(value, write, tuple(passed))


def unmoved(writers: Writers, value: Value, holding: float | None = None) -> Trail:
    """Where its elements, or this one of them, were computed before they were copied or picked."""

    def pick(write: Write) -> Value | None:
        facts, operands = write.op.operator.facts, operands_of(write)
        if holding is not None and len(operands) > 1:
            operands = [each for each in operands if each.summary and each.summary.min <= holding <= each.summary.max]
        return operands[0] if (facts.copies or facts.moves) and len(operands) == 1 else None

    return follow(writers, value, pick)


def is_from_outside(writers: Writers, trail: Trail) -> bool:
    if trail.maker:
        return trail.maker.op.operator.facts.lifts
    return all(found == "outside" for found, _ in writers.of(trail.value, None))


def is_all_zeros(value: Value) -> bool:
    return value.summary is not None and value.summary.zero == value.layout.numel > 0


def _has_zeros(value: Value) -> bool:
    return value.summary is not None and value.summary.zero > 0


def lost_epsilon(writers: Writers, value: Value) -> tuple[Op, float] | None:
    """The op that should have kept the value from 0, and its epsilon, if that is itself 0 in the op's dtype."""
    for _ in range(4):
        write = writers.last(value)
        if write is None or write.value.dtype not in FLOAT_LIMITS:
            return None
        op = write.op
        for name in op.operator.facts.epsilon:
            epsilon = op.arguments.get(name)
            if isinstance(epsilon, float) and 0 < epsilon <= FLOAT_LIMITS[write.value.dtype].smallest / 2:
                return op, epsilon
        if not op.operator.facts.keeps_epsilon:
            return None
        value = op.inputs[read_places(op, write.output)[0]]
    return None


def trail_of_zero(writers: Writers, value: Value) -> Trail:
    return follow(writers, value, _passes_zero_on)


def _passes_zero_on(write: Write) -> Value | None:
    """The one operand that can have."""
    facts, operands = write.op.operator.facts, operands_of(write)
    factors = operands if (facts.multiplies or facts.matmul) and not facts.has_addend and len(operands) == 2 else []
    if empty := sorted(filter(is_all_zeros, factors), key=lambda each: not each.flags & ValueFlag.PARAMETER):
        return empty[0]
    with_zeros = list(filter(_has_zeros, operands[:1] if facts.ratio else operands))
    cannot_cancel = all(each.summary and each.summary.min >= 0 for each in operands)
    keeps_zero = facts.keeps_zero or (facts.sums_zeros and cannot_cancel)
    return with_zeros[0] if len(with_zeros) == 1 and keeps_zero and not _multiplies_by_zero(write.op) else None


def trail_of_tiny(writers: Writers, value: Value) -> Trail:
    """For a number that is 0 by underflow, or nearly."""

    def pick(write: Write) -> Value | None:
        operands = operands_of(write)[: 1 if write.op.operator.facts.ratio else None]
        tiny = [each for each in operands if each.summary and 0 <= each.summary.min < _TINY]
        return tiny[0] if len(tiny) == 1 and write.op.operator.facts.keeps_zero else None

    return follow(writers, value, pick)


def operands_of(write: Write) -> list[Value]:
    operands = [write.op.inputs[place] for place in read_places(write.op, write.output)]
    return [each for each in operands if each.dtype in FLOAT_LIMITS or "moves" not in write.op.operator.traits]


def _multiplies_by_zero(op: Op) -> bool:
    return op.operator.key == "aten.mul" and op.arguments.get("other") == 0


def underflows(write: Write) -> bool:
    facts, operands = write.op.operator.facts, operands_of(write)
    if (
        not (facts.underflows or facts.never_zero)
        or _multiplies_by_zero(write.op)
        or any(each.kinds for each in operands)
    ):
        return False
    return facts.never_zero or not any(map(_has_zeros, operands))


def zero_underflowed(writers: Writers, value: Value) -> bool:
    write = trail_of_zero(writers, value).maker
    return write is not None and underflows(write)


def divides_by_inf(write: Write) -> bool:
    facts, operands = write.op.operator.facts, operands_of(write)
    divides = facts.divides and not facts.jumps and operands and not any(map(_has_zeros, operands))
    return bool(divides and operands[-1].kinds & ~Kind.NAN)


def zero_origin(writers: Writers, trail: Trail, what: str) -> str | None:
    if (write := trail.maker) is None:
        is_outside = is_from_outside(writers, trail)
        return f"{what} has its 0 from {describe(trail.value)}, which came from outside" if is_outside else None
    op = write.op
    if _multiplies_by_zero(op):
        return f"{what} is 0 because {op_at(op)} multiplies by 0"
    if divides_by_inf(write):
        return f"{what} is 0 because {op_at(op)} divides by inf"
    return f"{what} {'underflowed to 0 in' if underflows(write) else 'has its 0 from'} {op_at(op)}"


def describe(value: Value) -> str:
    return f"`{value.name}`" if value.name else f"a {form(value)} tensor"


def _peak(value: Value) -> float:
    return value.summary.peak if value.summary and value.dtype in FLOAT_LIMITS else 0.0


def largest_operand(op: Op, output: int | None) -> int | None:
    return max(read_places(op, output), key=lambda place: _peak(op.inputs[place]), default=None)


class Size(NamedTuple):
    words: str | None = None
    jumper: Write | None = None  # where it jumped most
    source: Trail | None = None  # if no op did much, and it was there from the step's beginning


def size_origin(writers: Writers, value: Value) -> Size:
    """Goes back along the largest operands of the step."""
    peak, current = _peak(value), value
    jump, found = 1.0, Size()
    for _ in range(_MAX_HOPS):
        write = writers.last(current)
        place = largest_operand(write.op, write.output) if write and write.op.step == value.step else None
        if write is None or place is None:
            if _peak(current) > max(jump, 10, peak / 100):
                holds = f"{describe(current)} holds up to {number(_peak(current))}"
                return Size(f"the size comes from {_maker(write, value.step)}: {holds}", None, Trail(current, write))
            break
        before, after = _peak(write.op.inputs[place]), _peak(write.value)
        if after / max(before, 1.0) > jump:
            jump, where = after / max(before, 1.0), f"{op_at(write.op)}, from {number(before)} to {number(after)}"
            found = Size(f"the largest operand reaches {number(peak)}; its size jumped most in {where}", write)
        if before <= 10:
            break
        current = write.op.inputs[place]
    return found if jump > 2 else Size()


def _maker(write: Write | None, step: int) -> str:
    if write is None:
        return "outside"
    return op_at(write.op) if write.op.step == step else "an earlier step"


def growth(trace: Trace, op: Op, place: int) -> str | None:
    """Compares the operand with the same operand of the same call in earlier steps."""
    earlier = [each for each in trace.step_numbers if each < op.step]
    if len(earlier) < 3:
        return None
    own = trace.step(op.step)
    site = own.op_stacks[op.index], own.op_modules[op.index], own.column("ops", "operator")[op.index]

    def calls(number: int) -> list[int]:
        step = trace.step(number)
        is_same = (
            (step.op_stacks == site[0]) & (step.op_modules == site[1]) & (step.column("ops", "operator") == site[2])
        )
        return np.flatnonzero(is_same).tolist()

    occurrence = calls(op.step).index(op.index)
    back = np.unique(np.geomspace(1, len(earlier), _STEPS_SAMPLED).round().astype(int))[::-1]  # dense near the end
    series = []
    for each in (earlier[-distance] for distance in back.tolist()):
        same = [trace.step(each).op(index) for index in calls(each)[occurrence : occurrence + 1]]
        series += [(each, _peak(call.inputs[place])) for call in same if place < len(call.inputs)]
    if len(series) < 3:
        return None
    usual = float(np.median([peak for _, peak in series[: max(len(series) // 10, 1)]]))
    since, start = next(point for point in reversed(series) if point[1] <= 2 * usual)
    now = _peak(op.inputs[place])
    if op.step - since < 3 or now < 5 * start:
        return None
    what = describe(op.inputs[place]) if op.inputs[place].name else "the operand"
    change = f"from {number(start)} to {number(now)} in {counted(op.step - since, 'step')}"
    return f"{what} has grown since step {since}: {change}"
