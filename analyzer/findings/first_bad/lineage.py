"""Where a culprit's zero or huge operand came from, and since when it grew."""

import numpy as np

from analyzer.dataflow.writers import Write, Writers
from analyzer.findings.first_bad.masks import read_places
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Op, Value
from analyzer.reading.trace import Trace
from analyzer.words import counted, form, number, op_at
from recorder.tracefile.schema import Kind

_MAX_HOPS = 200
_STEPS_SAMPLED = 200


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


def _zero_maker(writers: Writers, value: Value) -> tuple[Write | None, Value]:
    """Goes back for as long as exactly one operand can have passed the zero on."""
    for _ in range(_MAX_HOPS):
        write = writers.last(value)
        if write is None or _multiplies_by_zero(write.op):
            return write, value
        facts, operands = write.op.operator.facts, _operands(write)
        with_zeros = [each for each in operands if _has_zeros(each)]
        cannot_cancel = all(each.summary and each.summary.min >= 0 for each in operands)
        if len(with_zeros) != 1 or not (facts.keeps_zero or (facts.sums_zeros and cannot_cancel)):
            return write, value
        value = with_zeros[0]
    return writers.last(value), value


def _operands(write: Write) -> list[Value]:
    operands = [write.op.inputs[place] for place in read_places(write.op, write.output)]
    return [each for each in operands if each.dtype in FLOAT_LIMITS or "moves" not in write.op.operator.traits]


def _multiplies_by_zero(op: Op) -> bool:
    return op.operator.key == "aten.mul" and op.arguments.get("other") == 0


def _underflows(write: Write) -> bool:
    facts, operands = write.op.operator.facts, _operands(write)
    if (
        not (facts.underflows or facts.never_zero)
        or _multiplies_by_zero(write.op)
        or any(each.kinds for each in operands)
    ):
        return False
    return facts.never_zero or not any(map(_has_zeros, operands))


def zero_underflowed(writers: Writers, value: Value) -> bool:
    write, _ = _zero_maker(writers, value)
    return write is not None and _underflows(write)


def zero_origin(writers: Writers, value: Value, what: str) -> str | None:
    write, value = _zero_maker(writers, value)
    if write is None:
        is_outside = all(found == "outside" for found, _ in writers.of(value, None))
        return f"{what} has its 0 from {describe(value)}, which came from outside" if is_outside else None
    op, operands = write.op, _operands(write)
    if _multiplies_by_zero(op):
        return f"{what} is 0 because {op_at(op)} multiplies by 0"
    if (
        op.operator.facts.divides
        and not op.operator.facts.jumps
        and not any(map(_has_zeros, operands))
        and operands[-1].kinds & ~Kind.NAN
    ):
        return f"{what} is 0 because {op_at(op)} divides by inf"
    return f"{what} {'underflowed to 0 in' if _underflows(write) else 'has its 0 from'} {op_at(op)}"


def describe(value: Value) -> str:
    return f"`{value.name}`" if value.name else f"a {form(value)} tensor"


def _peak(value: Value) -> float:
    return value.summary.peak if value.summary and value.dtype in FLOAT_LIMITS else 0.0


def largest_operand(op: Op, output: int | None) -> int | None:
    return max(read_places(op, output), key=lambda place: _peak(op.inputs[place]), default=None)


def size_origin(writers: Writers, value: Value) -> str | None:
    """Goes back along the largest operands of the step, and names the op at which the size jumped most."""
    peak, current = _peak(value), value
    jump, jumper = 1.0, ""
    for _ in range(_MAX_HOPS):
        write = writers.last(current)
        place = largest_operand(write.op, write.output) if write and write.op.step == value.step else None
        if write is None or place is None:
            if _peak(current) > max(jump, 10, peak / 100):
                maker = _maker(write, value.step)
                return f"the size comes from {maker}: {describe(current)} holds up to {number(_peak(current))}"
            break
        before, after = _peak(write.op.inputs[place]), _peak(write.value)
        if after / max(before, 1.0) > jump:
            jump, jumper = after / max(before, 1.0), f"{op_at(write.op)}, from {number(before)} to {number(after)}"
        if before <= 10:
            break
        current = write.op.inputs[place]
    return f"the largest operand reaches {number(peak)}; its size jumped most in {jumper}" if jump > 2 else None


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
