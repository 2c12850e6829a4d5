"""Reads how the program met an inf or a nan, and asks the rules what that amounts to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from analyzer.findings.first_bad.answer import Meeting
from analyzer.reading.model import Value, own_frame
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from analyzer.words import place
from recorder.rules import harm
from recorder.rules.harm import Graph, How
from recorder.rules.standing import Origin, Standing
from recorder.rules.wording import how_met


@dataclass(frozen=True)
class Encounter:
    meeting: Meeting
    name: str
    position: int
    value: Value | None
    role: str | None  # of the harm; None if it was only noticed
    origins: frozenset[Origin]  # of what makes it so, since the value may hold masks and placeholders too
    beside: frozenset[Origin]  # of those others


def encounters(trace: Trace, step: Step) -> Iterator[Encounter]:
    for note in step.notes("meeting"):
        facts = note.facts
        met = harm.Meeting(
            How(facts["how"]), facts["is_single"], Graph(facts["graph"]), facts["is_gradient"], facts["was_absorbed"]
        )
        standings = [_standing(strand) for strand in facts["strands"]]
        role = next(filter(None, (harm.harm_in(met, standing) for standing in standings)), None)
        if role or any(harm.is_noticed(met, standing) for standing in standings):
            location = own_frame(step.texts.stack(facts["stack"]))
            meeting = Meeting(met.how.value, how_met(met.how, facts["name"], place(location)), step.number, location)
            places = (facts, *(strand["birth"] for strand in facts["strands"]))
            value = next(filter(None, (value_at(trace, each) for each in places)), None)
            origins, beside = frozenset(each.origin for each in standings), map(Origin, facts.get("beside", ()))
            yield Encounter(meeting, facts["name"], note.op, value, role, origins, frozenset(beside))


def _standing(strand: dict[str, Any]) -> Standing:
    return Standing(Origin(strand["origin"]), strand["is_nan"], strand["in_model"], strand["in_loss"])


def value_at(trace: Trace, facts: dict[str, Any]) -> Value | None:
    """The value that a note names by `step` and `value`, if the trace holds it."""
    if facts["value"] is None or not trace.has_step(facts["step"]):
        return None
    step = trace.step(facts["step"])
    return step.value(facts["value"]) if facts["value"] < step.rows("values") else None


def births_behind(step: Step, value: Value, *, is_nan: bool) -> list[dict[str, Any]]:
    """Where, in earlier steps, the recorder saw the infs or nans in the value's storage begin."""
    births = (birth for note in step.notes_about("descent", "storage", value.storage) for birth in note.facts["births"])
    return sorted((birth for birth in births if birth["is_nan"] is is_nan), key=lambda birth: birth["step"])
