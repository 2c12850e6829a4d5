"""A parameter as the origin of a zero or a size, and how it got there."""

from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.remedies.advice import Advice, Birth
from analyzer.reading.model import Value
from analyzer.reading.trace import Trace
from analyzer.words import counted, number
from recorder.rules.starts import MOST_ELEMENTS
from recorder.tracefile.schema import Role, ValueFlag


def name_of(trace: Trace, value: Value) -> str | None:
    """None if it is no parameter."""
    if value.flags & ValueFlag.PARAMETER and value.name:
        return value.name
    mark = lineage.holder(trace.step(value.step), value)
    return mark.name if mark and mark.role is Role.PARAMETER else None


def all_zeros(trace: Trace, value: Value, name: str) -> Advice:
    start = _start(trace, value, name)
    if start and start[1:] == (0, 0):
        since = "and has been from the start" if value.step == start[0] else "as it was at the start"
        remedy = f"initialise `{name}` with numbers other than 0, or do not normalise it"
        return Advice(remedy, evidence=(f"the parameter `{name}` is all zeros, {since}",))
    remedy = f"find what sets `{name}` to 0: its initialisation, a checkpoint, pruning or weight decay"
    return Advice(remedy, evidence=(f"the parameter `{name}` is all zeros",))


def extreme(trace: Trace, value: Value, name: str) -> Advice:
    """For one that is too far from 0."""
    assert value.summary
    sinks = -value.summary.min > value.summary.max
    now, start = value.summary.min if sinks else value.summary.max, _start(trace, value, name)
    before = start and start[1 if sinks else 2]
    if start and before == now:
        remedy = f"check how `{name}` is initialised or loaded"
        return Advice(remedy, evidence=(f"the parameter `{name}` has held {number(now)} from the start",))
    course = f"the parameter `{name}` holds {number(now)}"
    if start and before is not None and abs(before) < abs(now):
        change = f"from {number(before)} to {number(now)} over {counted(value.step - start[0], 'step')}"
        course = f"the parameter `{name}` has {'sunk' if sinks else 'grown'} {change}"
    return Advice(f"bound `{name}`: clamp it where it is used, or give it a lower learning rate", evidence=(course,))


def behind(birth: Birth, exponent: Value) -> Advice | None:
    """If the operand of an `exp` or the like is a parameter."""
    source = lineage.unmoved(birth.writers, exponent).value
    name = name_of(birth.trace, source) if source.summary else None
    return extreme(birth.trace, source, name) if name else None


def is_small(value: Value) -> bool:
    """As a temperature or a spread is, for which a bound is natural."""
    return value.layout.numel <= MOST_ELEMENTS and len(value.shape) < 2


def _start(trace: Trace, value: Value, name: str) -> tuple[int, float, float] | None:
    """The step in which its range was first known, and that range."""
    if value.summary and value.step == trace.options.get("first_step", 0):
        return value.step, value.summary.min, value.summary.max
    for note in trace.notes("start"):
        if name in note.facts["ranges"] and note.facts["step"] <= value.step:
            low, high = map(float, note.facts["ranges"][name])
            return note.facts["step"], low, high
    return None
