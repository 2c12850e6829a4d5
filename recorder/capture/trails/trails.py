"""Follows each inf and nan forwards from its birth, so that its standing is known when the program meets it.

It goes by whole tensors, where the analyzer goes back element by element.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from recorder.capture.gate import Gate
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import WEIGHT, Storage, Value
from recorder.capture.ledger.values import Values
from recorder.capture.trails.ancestry import Ancestry, kinds_in
from recorder.capture.trails.births import Birth, Pins, Strand, merged
from recorder.capture.trails.meetings import Meetings, Subject
from recorder.capture.trails.passages import Passage, Setting
from recorder.capture.trails.trained import Trained
from recorder.loop.loop import Loop
from recorder.rules.harm import How, could_cause_exception
from recorder.rules.masks import may_be_mask
from recorder.rules.standing import Origin
from recorder.tracefile.schema import OperandFlag, OpFlag, Phase, ValueFlag

_READ = int(OperandFlag.READ)


class Trail(NamedTuple):
    """Of the infs and nans in one storage."""

    strands: tuple[Strand, ...]
    counter: int | None = None  # of autograd nodes when it was computed; None if it has no graph


class Echo(NamedTuple):
    """Of a storage of integers or truth values that were computed from an inf or a nan."""

    subject: Subject
    is_test: bool


@dataclass(eq=False)
class Trails:
    _gate: Gate
    _loop: Loop
    _rows: Rows
    _values: Values
    _backlog: Backlog
    _pins: Pins
    _trained: Trained
    _meetings: Meetings

    def __post_init__(self) -> None:
        self._ancestry = Ancestry(self._pins, self._trained)
        self.begin_part()

    def begin_part(self) -> None:
        self._descents: set[tuple[int, Birth]] = set()
        self.earlier_steps: set[int] = set()  # with the births of what this part has touched

    def concerns(self, call: Call) -> bool:
        """For every op: notes which results depend on weights, and says whether an operand needs `follow`."""
        latest, is_concerned = 0, self._meetings.is_alert or self._backlog.is_pending or call.operator.is_collective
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
            self._backlog.when_measured(partial(self._follow, passage))
        self._meetings.after_op()

    def catch_up(self, call: Call, answer: object) -> None:
        """For an op that has answered the program with a number or a truth value, while summaries are on their way.

        The program has just waited for the device too, and its frames will be gone by the next wait.
        """
        is_waiting = any(map(self._backlog.is_waiting, call.inputs))
        if not math.isfinite(answer) if isinstance(answer, float) else is_waiting:
            self._backlog.settle()
            self._meetings.after_op()

    def follow_refusal(self, call: Call) -> None:
        """Call when an op has raised."""
        passage, operator = Passage(call, self._setting(call)), call.operator
        self._backlog.settle()
        refuses_numbers = operator.facts.refuses or not operator.name.startswith("aten.")
        for place, (value, storage) in enumerate(zip(passage.inputs, passage.sources, strict=True)):
            echo = storage.trail if storage and isinstance(storage.trail, Echo) else None
            if echo and (refuses_numbers or not echo.is_test):
                self._meet(How.REFUSED, passage, echo.subject)
            elif refuses_numbers and value.kinds and call.form.access[place] & _READ:
                self._meet(How.REFUSED, passage, self._subject_at(passage, place))
        self._meetings.after_op()

    def read_out(self, how: How, tensor: torch.Tensor, name: str) -> None:
        """For the ways out of torch that run no op. Call inside `Unobserved`."""
        storage = self._values.storage_of(tensor)
        if any(value.kinds or self._backlog.is_waiting(value) for value in storage.values.values()):
            self._backlog.settle()
        if storage.trail is None:
            return
        if isinstance(storage.trail, Echo):
            how, subject = How.TESTED, storage.trail.subject if storage.trail.is_test else None
        else:
            value = self._values.read(tensor)
            self._backlog.settle()
            subject = self.subject(value, storage) if value.kinds and not value.flags & ValueFlag.UNWRITTEN else None
        if subject is not None:
            self._meetings.meet_here(how, subject, name)

    def subject(self, value: Value, storage: Storage | None, reader: Passage | None = None) -> Subject:
        """A value that holds inf or nan, with their past. What has none so far is born here, from outside."""
        trail = storage.trail if storage and isinstance(storage.trail, Trail) else Trail(())
        held = kinds_in(value)
        strands = [strand for strand in trail.strands if strand.standing.is_nan in held]
        has_arrived = value.flags & ValueFlag.PENDING  # this rank's padding does not account for what others sent
        known = {past.is_nan for _, past in strands if not (has_arrived and past.origin is Origin.UNWRITTEN)}
        if new := [self._ancestry.of_stranger(value, reader, is_nan=is_nan) for is_nan in held if is_nan not in known]:
            strands += new
            if storage:
                storage.trail = trail._replace(strands=(*trail.strands, *new))
        if storage:
            self._note_descent(storage, strands)
        model_pass = storage.model_pass if storage else 0
        return Subject(tuple(strands), self._pins.part, value.index, value.layout.numel, trail.counter, model_pass)

    def _setting(self, call: Call) -> Setting:
        in_backward = self._loop.backward_depth > 0
        is_scaling = call.site.flags & OpFlag.SCALES_LOSS != 0
        is_on_gradients = in_backward or call.site.phase == Phase.OPTIMIZER or _may_share_gradients(call)
        is_scaled = is_scaling or (self._loop.scalers.update_will_follow and is_on_gradients)
        return Setting(self._gate.expected_depth > 0, in_backward, is_scaled)

    def _subject_at(self, passage: Passage, place: int) -> Subject:
        return self.subject(passage.inputs[place], passage.sources[place], passage)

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
        if operator.is_collective:
            self._ancestry.note_arrival(passage)
        if passage.is_clear():
            return
        read = [place for place, access in enumerate(passage.form.access) if access & _READ or operator.is_view]
        subjects = {place: self._subject_at(passage, place) for place in read if passage.inputs[place].kinds}
        if passage.constants and (subjects or any(value.kinds for value in passage.outputs)):
            self._rows.add_note("constant", passage.index, {"numbers": sorted(set(map(str, passage.constants)))})
        if operator.is_view:
            return
        trails = {place: storage.trail for place in read if (storage := passage.sources[place])}
        echo = next((trail for trail in trails.values() if isinstance(trail, Echo)), None)
        if operator.hands_over:
            self._hand_over(passage, list(subjects.values()), echo)
            return
        held = {place: subject.strands for place, subject in subjects.items()}
        for output, (value, storage) in enumerate(zip(passage.outputs, passage.targets, strict=True)):
            if storage is None:
                continue
            is_exact = not value.layout.is_inexact
            strands = _in_bytes(passage, trails) if is_exact else self._ancestry.of_result(passage, output, held)
            if isinstance(storage.trail, Trail) and value.index not in passage.is_whole:
                strands = [*storage.trail.strands, *strands]
            if strands:
                storage.trail = Trail(merged(strands), passage.counter if passage.has_graph else None)
            else:
                storage.trail = (_echo_of(subjects.values(), value) or echo) if is_exact else None
        self._note_outcome(passage, subjects)

    def _hand_over(self, passage: Passage, subjects: list[Subject], echo: Echo | None) -> None:
        if echo and echo.is_test:
            self._meet(How.TESTED, passage, echo.subject)
        for subject in subjects:
            if passage.operator.facts.gives == "number":
                self._ancestry.last_item = subject.strands
                self._meet(How.PRINTED if passage.site.is_formatting else How.READ, passage, subject)
            else:
                self._meet(How.TESTED, passage, subject)

    def _note_outcome(self, passage: Passage, subjects: dict[int, Subject]) -> None:
        how, numbers = _choice(passage), [value for value in passage.outputs if value.layout.is_inexact]
        is_absorbed = how is None and numbers and all(value.measurement and not value.kinds for value in numbers)
        for place, subject in subjects.items():
            if how is How.CAST or (how and not may_be_mask(passage.inputs[place].kinds)):  # nothing picks a mask
                self._meet(how, passage, subject)
            for birth, _ in subject.strands if is_absorbed else ():
                birth.was_absorbed = True

    def _meet(self, how: How, passage: Passage, subject: Subject) -> None:
        if passage.site.flags & OpFlag.RERUN:  # it may hold an inf that the compiled kernels never made
            return
        name = "item" if passage.operator.facts.gives == "number" else passage.operator.family
        name = passage.form.arguments.get("api_name") or name
        self._meetings.meet(how, subject, name, passage.site.stack_id, passage.index)


def _may_share_gradients(call: Call) -> bool:
    """As a program does by hand after its backward pass. A pipeline's messages may be activations."""
    operator = call.operator
    is_message = operator.facts.role in ("receive", "batch", "broadcast")
    return operator.is_collective and not is_message and call.site.outermost_call_depth is None


def _in_bytes(passage: Passage, trails: dict[int, object]) -> list[Strand]:
    """What a result of integers takes over from floats that were viewed as bytes."""
    operator = passage.operator
    if not (operator.moves or operator.facts.copies or operator.is_collective):
        return []
    raw = (trail for place, trail in trails.items() if not passage.inputs[place].layout.is_inexact)
    return [strand for trail in raw if isinstance(trail, Trail) for strand in trail.strands]


def _echo_of(subjects: Iterable[Subject], result: Value) -> Echo | None:
    for subject in subjects:
        if any(could_cause_exception(standing) for _, standing in subject.strands):
            return Echo(subject, is_test=result.layout.dtype is torch.bool)
    return None


def _choice(passage: Passage) -> How | None:
    facts = passage.operator.facts
    gives_integers = any(not value.layout.is_inexact for value in passage.outputs)
    if facts.compares:
        return How.COMPARED
    if facts.copies and gives_integers:
        return How.COMPARED if passage.outputs[0].layout.dtype is torch.bool else How.CAST
    return How.DECIDED if facts.decides and (gives_integers or passage.operator.is_random) else None
