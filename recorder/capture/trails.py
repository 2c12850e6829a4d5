"""Follows each inf and nan forwards from its birth, so that its standing is known when the program meets it.

It goes by whole tensors, where the analyzer goes back element by element.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from recorder.capture.births import Birth, Pins, Strand, merged
from recorder.capture.calls import Call
from recorder.capture.meetings import Meetings, Subject
from recorder.capture.passages import Passage, Setting
from recorder.capture.rows import Rows
from recorder.capture.trained import Trained
from recorder.capture.values import WEIGHT, Storage, Value, Values
from recorder.capture.witnesses import counts_of
from recorder.rules import ops, standing
from recorder.rules.harm import How
from recorder.rules.standing import Act, Origin, Standing
from recorder.tracefile.schema import NO_ROW, NO_TEXT, Kind, OperandFlag, ValueFlag

_READ = int(OperandFlag.READ)
_NAN, _INF = int(Kind.NAN), int(Kind.POS_INF | Kind.NEG_INF)


class Trail(NamedTuple):
    """Of the infs and nans in one storage."""

    strands: tuple[Strand, ...]
    counter: int | None = None  # of autograd nodes when it was computed; None if it has no graph


class Echo(NamedTuple):
    """Of a storage of integers or truth values that were computed from an inf or a nan."""

    subject: Subject
    is_test: bool


class Trails:
    def __init__(
        self,
        rows: Rows,
        values: Values,
        pins: Pins,
        trained: Trained,
        meetings: Meetings,
        setting: Callable[[Call], Setting],
    ) -> None:
        self._rows = rows
        self._values = values
        self._pins = pins
        self._trained = trained
        self._meetings = meetings
        self._setting = setting
        self._last_item: tuple[Strand, ...] = ()  # it may come back as a Python number
        self.begin_part()

    def begin_part(self) -> None:
        self._descents: set[tuple[int, Birth]] = set()
        self.earlier_steps: set[int] = set()  # with the births of what this part has touched

    def concerns(self, call: Call) -> bool:
        """For every op: notes which results depend on weights, and says whether an operand needs `follow`."""
        latest, is_concerned = 0, self._meetings.is_alert
        for tensor, value, access in zip(call.tensors, call.inputs, call.form.access, strict=True):
            if (storage := value.storage()) is None:
                continue
            if not storage.model_pass and tensor.requires_grad:
                storage.model_pass = WEIGHT
            if access & _READ and storage.model_pass > latest:
                latest = storage.model_pass
            is_concerned = is_concerned or storage.trail is not None or value.kinds != 0
        latest = min(latest, self._trained.number)
        for value in call.outputs if latest else ():
            if value.layout.is_inexact and (storage := value.storage()) and storage.model_pass < latest:
                storage.model_pass = latest
        return is_concerned

    def follow(self, call: Call) -> None:
        """Call once the op's row is written."""
        operator = call.operator
        if not (operator.is_view or operator.allocates) or operator.lifts:
            passage = Passage(call, self._setting(call))
            self._values.when_measured(partial(self._follow, passage))
        self._meetings.after_op()

    def follow_refusal(self, call: Call) -> None:
        """Call when an op has raised."""
        passage, operator = Passage(call, self._setting(call)), call.operator
        self._values.settle()
        refuses_numbers = operator.family in ops.REFUSES_NUMBERS or not operator.name.startswith("aten.")
        for place, (value, storage) in enumerate(passage.inputs_with_storages()):
            echo = storage.trail if storage and isinstance(storage.trail, Echo) else None
            if echo and (refuses_numbers or not echo.is_test):
                self._meet(How.REFUSED, passage, echo.subject)
            elif refuses_numbers and value.kinds and call.form.access[place] & _READ:
                self._meet(How.REFUSED, passage, self._subject_at(passage, place))
        self._meetings.after_op()

    def read_out(self, how: How, tensor: torch.Tensor, name: str) -> None:
        """For the ways out of torch that run no op. Call inside `Unobserved`."""
        storage = self._values.storage_of(tensor)
        if any(value.kinds or self._values.is_waiting(value) for value in storage.values.values()):
            self._values.settle()
        if storage.trail is None:
            return
        if isinstance(storage.trail, Echo):
            how, subject = How.TESTED, storage.trail.subject if storage.trail.is_test else None
        else:
            value = self._values.read(tensor)
            self._values.settle()
            subject = self.subject(value, storage) if value.kinds and not value.flags & ValueFlag.UNWRITTEN else None
        if subject is not None:
            self._meetings.meet_here(how, subject, name)

    def subject(self, value: Value, storage: Storage | None, reader: Passage | None = None) -> Subject:
        """A value that holds inf or nan, with their past. What has none so far is born here, from outside."""
        trail = storage.trail if storage and isinstance(storage.trail, Trail) else Trail(())
        held = [is_nan for is_nan, kinds in ((True, _NAN), (False, _INF)) if value.kinds & kinds]
        strands = [strand for strand in trail.strands if strand.standing.is_nan in held]
        known = {strand.standing.is_nan for strand in strands}
        if new := [self._adopt(value, reader, is_nan) for is_nan in held if is_nan not in known]:
            strands += new
            if storage:
                storage.trail = trail._replace(strands=(*trail.strands, *new))
        if storage:
            self._note_descent(storage, strands)
        model_pass = storage.model_pass if storage else 0
        return Subject(tuple(strands), self._pins.part, value.index, value.layout.numel, trail.counter, model_pass)

    def _subject_at(self, passage: Passage, place: int) -> Subject:
        return self.subject(passage.inputs[place], passage.sources[place], passage)

    def _adopt(self, value: Value, reader: Passage | None, is_nan: bool) -> Strand:
        found = standing.from_outside(is_nan=is_nan, is_negative=not value.kinds & Kind.POS_INF)
        is_lifted = reader is not None and reader.operator.lifts
        if reader and is_lifted and reader.setting.is_expected:
            found = Standing(Origin.EXPECTED, is_nan)
        elif reader and is_lifted and (value.layout.numel == 1 or reader.spells(is_nan=is_nan)):
            came_back = self._came_back(reader, is_nan)
            if came_back:
                return came_back[0]
            found = standing.from_python(is_nan=is_nan, is_constant=reader.spells(is_nan=is_nan), is_padding=False)
        elif not value.flags & (ValueFlag.OUTSIDE | ValueFlag.PENDING):
            found = Standing(Origin.FAULT, is_nan)  # left in memory from `empty`
        return Strand(self._birth(reader, value, is_nan), found)

    def _birth(self, passage: Passage | None, value: Value, is_nan: bool) -> Birth:
        if passage is None:
            return Birth(self._pins.at((NO_TEXT, NO_TEXT)), NO_ROW, value.index, is_nan, is_gradient=False)
        pin = self._pins.at((passage.site.stack_id, passage.operator.string_id))
        return Birth(pin, passage.index, value.index, is_nan, passage.setting.in_backward)

    def _came_back(self, passage: Passage, is_nan: bool) -> list[Strand]:
        if passage.spells(is_nan=is_nan) or (passage.operator.moves and not is_nan):
            return []
        return [strand for strand in self._last_item if strand.standing.is_nan is is_nan]

    def _note_descent(self, storage: Storage, strands: list[Strand]) -> None:
        """The steps between a birth and this one may not be kept, so the analyzer is told where to go on."""
        births = [birth for birth, _ in strands if birth.pin.part is not self._pins.part]
        if new := [birth for birth in dict.fromkeys(births) if (storage.id, birth) not in self._descents]:
            self._descents.update((storage.id, birth) for birth in new)
            self.earlier_steps.update(birth.pin.part.step for birth in new)
            facts = {"storage": storage.id, "births": [birth.describe() for birth in new]}
            self._rows.add_note("descent", self._rows.op_count, facts)

    def _follow(self, passage: Passage) -> None:
        operator = passage.operator
        reads = [access & _READ or operator.is_view for access in passage.form.access]
        bad = [place for place, value in enumerate(passage.inputs) if reads[place] and value.kinds]
        subjects = {place: self._subject_at(passage, place) for place in bad}
        trails = [
            storage.trail if storage and is_read else None
            for storage, is_read in zip(passage.sources, reads, strict=True)
        ]
        if passage.constants and (subjects or any(value.kinds for value in passage.outputs)):
            self._rows.add_note("constant", passage.index, {"numbers": sorted(set(map(str, passage.constants)))})
        if operator.is_view:
            return
        echo = next((trail for trail in trails if isinstance(trail, Echo)), None)
        if operator.hands_over:
            self._hand_over(passage, list(subjects.values()), echo)
            return
        for output, (value, storage) in enumerate(zip(passage.outputs, passage.targets, strict=True)):
            places = passage.read_positions(output)
            if storage is not None and value.layout.is_inexact:
                self._write(passage, value, storage, self._strands_made(passage, output, places, subjects))
            elif storage is not None:
                storage.trail = self._derived(passage, output, places, subjects, trails) or echo
        self._note_outcome(passage, subjects)

    def _hand_over(self, passage: Passage, subjects: list[Subject], echo: Echo | None) -> None:
        if echo and echo.is_test:
            self._meet(How.TESTED, passage, echo.subject)
        for subject in subjects:
            if passage.operator.family in ops.ITEMS:
                self._last_item = subject.strands
                self._meet(How.PRINTED if passage.site.is_formatting else How.READ, passage, subject)
            else:
                self._meet(How.TESTED, passage, subject)

    def _note_outcome(self, passage: Passage, subjects: dict[int, Subject]) -> None:
        how, numbers = _choice(passage), [value for value in passage.outputs if value.layout.is_inexact]
        is_absorbed = how is None and numbers and all(value.measurement and not value.kinds for value in numbers)
        for place, subject in subjects.items():
            if how is How.CAST or (how and passage.inputs[place].kinds != Kind.NEG_INF):  # nothing picks a -inf
                self._meet(how, passage, subject)
            for birth, _ in subject.strands if is_absorbed else ():
                birth.was_absorbed = True

    def _meet(self, how: How, passage: Passage, subject: Subject) -> None:
        name = passage.form.arguments.get("api_name") or passage.operator.family
        name = "item" if name in ops.ITEMS else name
        self._meetings.meet(how, subject, name, passage.site.stack_id, passage.index)

    def _derived(
        self, passage: Passage, output: int, places: list[int], subjects: dict[int, Subject], trails: list[object]
    ) -> Trail | Echo | None:
        """For a result of integers or truth values, which may be the bytes of floats on their way elsewhere."""
        operator, is_truth = passage.operator, str(passage.outputs[output].layout.dtype) == "torch.bool"
        for subject in (subjects[place] for place in places if place in subjects):
            if any(each.origin is Origin.EXACT or each.in_loss or not each.is_intended for _, each in subject.strands):
                return Echo(subject, is_test=is_truth)
        if operator.moves or operator.family in ops.COPIES or operator.is_collective:
            raw = (trails[place] for place in places if not passage.inputs[place].layout.is_inexact)
            if strands := [strand for trail in raw if isinstance(trail, Trail) for strand in trail.strands]:
                return Trail(merged(strands))
        kept = passage.targets[output].trail  # type: ignore[union-attr]
        return kept if isinstance(kept, Trail) and passage.outputs[output].index not in passage.is_whole else None

    def _write(self, passage: Passage, value: Value, storage: Storage, strands: list[Strand]) -> None:
        if isinstance(storage.trail, Trail) and value.index not in passage.is_whole:
            strands = [*storage.trail.strands, *strands]
        storage.trail = Trail(merged(strands), passage.counter if passage.has_graph else None) if strands else None

    def _strands_made(
        self, passage: Passage, output: int, places: list[int], subjects: dict[int, Subject]
    ) -> list[Strand]:
        made = passage.outputs[output]
        found = [
            (passage.inputs[place], strand)
            for place in places
            if place in subjects
            for strand in subjects[place].strands
        ]
        if not (made.kinds or (found and made.measurement is None)):
            return []
        act = passage.act(output, places, on_trained_line=self._trained.has_line(passage.site.stack_id))
        carried = [Strand(birth, standing.passed(past, act, value.layout.numel)) for value, (birth, past) in found]
        if made.measurement is None:  # as while a collective is under way
            return carried
        nans, infs = ([each for each in carried if each.standing.is_nan is is_nan] for is_nan in (True, False))
        more_nan, more_inf = _gains(passage, output, places)
        strands = [*(nans if made.kinds & _NAN else ()), *(infs if made.kinds & _INF else ())]
        if more_nan:
            turned = [Strand(birth, past._replace(is_nan=True)) for birth, past in infs if not past.is_intended]
            strands += turned if turned and not act.is_expected else self._born(passage, made, act, is_nan=True)
        if more_inf:
            strands += self._born(passage, made, act, is_nan=False)
        return strands

    def _born(self, passage: Passage, made: Value, act: Act, *, is_nan: bool) -> list[Strand]:
        came_back = self._came_back(passage, is_nan) if passage.takes_number(is_nan=is_nan) else []
        strands = [Strand(birth, standing.passed(past, act, 1)) for birth, past in came_back]
        return strands or [Strand(self._birth(passage, made, is_nan), standing.born(act, is_nan=is_nan))]


def _choice(passage: Passage) -> How | None:
    family = passage.operator.family
    gives_integers = any(not value.layout.is_inexact for value in passage.outputs)
    if family in ops.ORDERINGS:
        return How.COMPARED
    if family in ops.COPIES and gives_integers:
        return How.COMPARED if str(passage.outputs[0].layout.dtype) == "torch.bool" else How.CAST
    return How.DECIDED if family in ops.DECISIONS and (gives_integers or passage.operator.is_random) else None


def _gains(passage: Passage, output: int, places: list[int]) -> tuple[bool, bool]:
    """Whether the result holds more nan, and more inf, than the operands can account for."""
    made, operands = passage.outputs[output], [passage.inputs[place] for place in places]
    if passage.operator.moves:  # which can add only the number that it fills in
        fills = [passage.takes_number(is_nan=is_nan) for is_nan in (True, False)]
        operands = [value for value in operands if not value.kinds & (fills[0] * _NAN | fills[1] * _INF)]
    is_counted = passage.operator.is_pointwise and not passage.operator.moves
    nan, inf = 0, 0
    for value in operands:
        counts = counts_of(value)
        repeats = made.layout.numel // max(value.layout.numel, 1) if is_counted else made.layout.numel
        nan, inf = nan + counts[0] * repeats, inf + (counts[1] + counts[2]) * repeats
    counts = counts_of(made)
    return counts[0] > nan, counts[1] + counts[2] > inf
