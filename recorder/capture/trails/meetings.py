"""Notes how the program meets an inf or a nan: by reading, testing or choosing from it, or by raising over it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from types import FrameType
from typing import NamedTuple

from recorder.capture.gate import Gate
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.rows import Rows
from recorder.capture.trails.births import Birth, Part, Strand
from recorder.capture.trails.trained import Trained
from recorder.rules import harm
from recorder.rules.harm import Graph, How, Meeting
from recorder.stacks import raises
from recorder.stacks.raises import Reading, Stop
from recorder.stacks.sources import Sources
from recorder.stacks.variables import program_frames

_MAX_NOTED = 1000
_MAX_READINGS = 16
_OPS_BEFORE_A_RAISE = 64  # in which a program may put its complaint together


class Subject(NamedTuple):
    """A value that holds inf or nan."""

    strands: tuple[Strand, ...]
    part: Part
    value: int
    numel: int
    counter: int | None  # of autograd nodes when it was computed; None if it has no graph
    model_pass: int


@dataclass(frozen=True)
class Sighting:
    how: How
    subject: Subject
    name: str  # of the op, the method or the exception
    stack: int
    position: int


class Met(NamedTuple):
    """A meeting of a kind that the run has not had before."""

    sighting: Sighting
    role: str | None  # of the harm; None for what is only noticed, or in doubt
    strands: list[Strand]


class Meetings:
    """Each is noted once for its line and the site of its birth, so a nan metric in every step adds nothing."""

    def __init__(self, gate: Gate, rows: Rows, backlog: Backlog, sources: Sources, trained: Trained) -> None:
        self._gate = gate
        self._rows = rows
        self._backlog = backlog
        self._sources = sources
        self._trained = trained
        self.subscribers: list[Callable[[Met], None]] = []
        self._noted: set[object] = set()
        self._open: dict[object, Sighting] = {}  # what they amount to depends on what the program does next
        self._readings: deque[tuple[Sighting, Reading]] = deque(maxlen=_MAX_READINGS)
        self._testing_frames: list[FrameType] = []
        self.is_alert = False  # whether `after_op` must be called even for an op with only finite operands
        self._new: list[Met] = []
        self.harm_count = 0
        self.skips_again = False  # whether batch after batch has a bad loss and no backward pass
        self._forward_pass = trained.number  # which lags behind it while summaries are on their way

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def meet(self, how: How, subject: Subject, name: str, stack: int, position: int) -> None:
        sighting = Sighting(how, subject, name, stack, position)
        if how in (How.TESTED, How.READ, How.PRINTED):
            self._note_reading(sighting)
        may_change = how in harm.CHECKS or any(birth.is_gradient for birth, _ in subject.strands)
        if how in harm.ENDINGS or not (may_change or self._graph_of(subject) is Graph.DROPPED):
            self._note(sighting, self._graph_of(subject))
        elif len(self._open) < _MAX_NOTED:
            key = (how, stack, *(birth.pin.site for birth, _ in subject.strands))
            is_again = self._open.setdefault(key, sighting) is not sighting
            self.skips_again = self.skips_again or (is_again and subject.numel == 1 and subject.counter is not None)

    def meet_here(self, how: How, subject: Subject, name: str) -> None:
        stack = self._sources.stack_id_of(program_frames())
        self.meet(how, subject, name, stack, self._rows.op_count)

    def after_op(self) -> None:
        if self._testing_frames:
            self._look_for_caught_raise()
        if self._new:
            self._gate.safely(self.deliver)

    def deliver(self) -> None:
        new, self._new = self._new, []
        for met, subscriber in product(new, self.subscribers):
            subscriber(met)

    def backward_begins(self, first_sequence: float) -> None:
        """`first_sequence` is the number of its oldest node. Call once `Trained` knows the pass."""
        self._forward_pass, self.skips_again = self._forward_pass + 1, False
        for key, sighting in list(self._open.items()):
            if (counter := sighting.subject.counter) is not None:
                del self._open[key]
                self._note(sighting, Graph.TRAINED if first_sequence < counter else Graph.DROPPED)

    def raised(self, error: BaseException) -> None:
        self._backlog.settle()
        stops = raises.stops_of(error.__traceback__)
        how = How.EXITED if isinstance(error, SystemExit) else How.RAISED
        self._blame_raise(how, stops, type(error))

    def conclude(self) -> None:
        """Call when a step or an evaluation batch ends."""
        self._backlog.settle()
        if self._testing_frames:
            self._look_for_caught_raise()
            self._watch([])
        self._readings.clear()
        waiting, self._open, self.skips_again = self._open, {}, False
        for sighting in waiting.values():
            self._note(sighting, self._graph_of(sighting.subject))

    def _graph_of(self, subject: Subject) -> Graph:
        if subject.counter is None:
            return Graph.NONE
        return Graph.TRAINED if subject.model_pass < self._forward_pass else Graph.DROPPED

    def _note_reading(self, sighting: Sighting) -> None:
        frames, is_test = program_frames(), sighting.how is How.TESTED
        if is_test and self._testing_frames:
            self._look_for_caught_raise()
        self._readings.append((sighting, raises.reading_in(frames, is_test=is_test)))
        if is_test:
            self._watch(frames[: raises.CALLERS_OF_A_TEST])

    def _watch(self, frames: list[FrameType]) -> None:
        self._testing_frames = frames
        self.is_alert = bool(frames)

    def _look_for_caught_raise(self) -> None:
        still_running, stops = raises.split_ended(self._testing_frames)
        is_recent = bool(self._readings) and self._rows.op_count <= self._readings[-1][0].position + _OPS_BEFORE_A_RAISE
        self._watch(still_running if is_recent else [])
        self.caught(stops)

    def caught(self, stops: list[Stop]) -> None:
        """`stops` are where the frames of a test have ended."""
        while stops and not self._blame_raise(How.CAUGHT, stops, None):
            stops = stops[:-1]  # a helper that only returned the answer

    def _blame_raise(self, how: How, stops: list[Stop], kind: type[BaseException] | None) -> bool:
        for sighting, reading in reversed(self._readings):
            is_recent = self._rows.op_count <= sighting.position + _OPS_BEFORE_A_RAISE
            if (is_recent or not reading.is_test) and raises.follows_from(reading, stops, kind):
                stack = self._sources.stack_id(raises.whole_stack(stops)) if kind else sighting.stack
                name = kind.__name__ if kind else ""
                self._readings.clear()
                self._note(replace(sighting, how=how, name=name, stack=stack), self._graph_of(sighting.subject))
                return True
        return False

    def _note(self, sighting: Sighting, graph: Graph) -> None:
        subject = sighting.subject
        by_meeting: dict[Meeting, list[Strand]] = {}
        for birth, standing in subject.strands:
            meeting = Meeting(sighting.how, subject.numel == 1, graph, birth.is_gradient, birth.was_absorbed)
            if graph is Graph.DROPPED and self._has_trained_since(birth):
                standing = standing._replace(in_loss=standing.in_model and not standing.is_intended)
            by_meeting.setdefault(meeting, []).append(Strand(birth, standing))
        for meeting, strands in by_meeting.items():
            self._note_strands(sighting, meeting, strands)

    def _has_trained_since(self, birth: Birth) -> bool:
        """A first batch may be skipped before any backward pass has shown which lines make the loss."""
        return self._trained.has_line(birth.pin.site[0])

    def _note_strands(self, sighting: Sighting, meeting: Meeting, strands: list[Strand]) -> None:
        roles = [harm.harm_in(meeting, standing) for _, standing in strands]
        role = next(filter(None, roles), None)
        if role:
            strands = [strand for strand, own in zip(strands, roles, strict=True) if own]
        else:
            strands = [strand for strand in strands if harm.is_noticed(meeting, strand.standing)]
        subject, line = sighting.subject, self._sources.line_of(sighting.stack)
        origins, kinds = {each.origin for _, each in strands}, {each.is_nan for _, each in strands}
        beside = {each.origin for _, each in subject.strands if each.is_nan in kinds} - origins
        sure_role = None if harm.is_doubtful(origins, beside) else role
        self.harm_count += sure_role is not None
        keys = {(meeting.how, line, role, sure_role, birth.pin.site) for birth, _ in strands}
        has_room = len(self._noted) < (2 * _MAX_NOTED if role else _MAX_NOTED)
        if keys <= self._noted or not has_room or not self._rows.is_kept:
            return
        self._noted |= keys
        facts = {
            **meeting._asdict(),
            "name": sighting.name,
            "stack": sighting.stack,
            "step": subject.part.step,
            "value": None if subject.part.is_dropped else subject.value,
            "strands": [{**standing._asdict(), "birth": birth.describe()} for birth, standing in strands],
            "beside": sorted(beside),
        }
        self._rows.add_note("meeting", sighting.position, facts)
        self._new.append(Met(sighting, sure_role, strands))
