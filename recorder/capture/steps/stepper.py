"""Ends each step and begins the next, in every part of the capture."""

import traceback
from dataclasses import dataclass

from recorder.capture.gate import Gate
from recorder.capture.ledger.graph import Graph
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.capture.steps.keeper import Keeper
from recorder.capture.steps.marks import Marks
from recorder.capture.trails.meetings import Meetings
from recorder.loop.loop import Loop
from recorder.loop.steps import Steps
from recorder.sink import Sink
from recorder.stacks.sources import Sources
from recorder.tracefile.schema import StepFlag


@dataclass(eq=False)
class Stepper:
    """Call inside `Gate.safely`."""

    _gate: Gate
    _loop: Loop
    _sink: Sink
    _rows: Rows
    _values: Values
    _graph: Graph
    _sources: Sources
    _marks: Marks
    _meetings: Meetings
    _keeper: Keeper

    def __post_init__(self) -> None:
        self.steps = Steps(self.end_step, self._loop.is_busy)
        self._first_step = self._rows.step
        self._last_step = self._first_step - 1
        self._is_flushing = False
        self._noted_error: int | None = None  # its id, since its traceback holds the step's tensors

    @property
    def was_idle(self) -> bool:
        return self._rows.step == self._first_step and not self.steps.did_work

    def begin_step(self, number: int) -> None:
        self._rows.begin(number)
        self._keeper.begin_step()
        self._values.begin_step()
        self._marks.begin_step()
        self.steps.begin_step()
        self._graph.end_step()
        self._loop.scalers.scaled_this_step = False
        self._loop.begin_step()

    def renumber(self, number: int) -> None:
        if number > self._rows.step and not self._keeper.has_flushed:
            self._keeper.renumber(number)
            self._loop.begin_step()

    def end_step(self, flags: int = 0) -> None:
        is_bad = False
        if self._rows.is_kept:
            self._gate.safely(self._marks.add_model_tensors)
            is_bad = self._loop.end_step()
        self._gate.safely(self.conclude_meetings)
        self._is_flushing = True  # a signal handler's `close` must not end this step a second time
        self._keeper.end_step(flags, is_bad=is_bad, looks_bad=self._marks.step_looks_bad)
        self._last_step = self._last_step if flags & StepFlag.TAIL else self._rows.step
        self.begin_step(self._rows.step + 1)
        self._is_flushing = False

    def end_raised_step(self, error: BaseException) -> None:
        """The program may catch the error and go on."""
        self._noted_error = id(error)
        self._meetings.raised(error)
        self._write_exception(error)
        self.end_step(StepFlag.RAISED)

    def begin_batch(self) -> None:
        """An evaluation batch, which stays in the step only if the program meets an inf or nan in it or keeps one."""
        self.end_batch()
        self._keeper.begin_batch(self._marks.step_looks_bad)

    def end_batch(self) -> None:
        if self._keeper.in_batch:
            self.conclude_meetings()
            self._keeper.end_batch()

    def begin_replay(self, number: int) -> None:
        """Of a part of a watched step. Whatever ran since the last one went unseen."""
        if number != self._rows.step:
            self.begin_step(number)
        self.steps.enter_explicit_step()
        self._values.begin_step()
        self._marks.begin_step()
        self._keeper.begin_batch(looks_bad=False)

    def end_replay(self, *, is_faithful: bool, is_harm: bool) -> None:
        """One that differs from the live step is taken back."""
        if is_faithful:
            self._keeper.keep_batch(is_harm=is_harm or self._marks.step_looks_bad)
        else:
            self._keeper.drop_batch()
        self._marks.end_replay()

    def flush(self) -> None:
        was_flushing, self._is_flushing = self._is_flushing, True
        self._keeper.flush()
        self._is_flushing = was_flushing
        self.steps.note_length(self._rows.op_count, skips_batches=self._meetings.skips_again)

    def save_step(self, number: int) -> None:
        """Call before the user is told that a step went bad. One that has ended is on disk already."""
        if number == self._rows.step and self._rows.is_kept and not self._is_flushing:
            self._is_flushing = True
            self._keeper.save_now()
            self._is_flushing = False

    def close(self, error: BaseException | None) -> None:
        """Writes what is left."""
        safely, rows = self._gate.safely, self._rows
        if error is not None:
            safely(self._meetings.raised, error)
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is not None and id(error) != self._noted_error:
            safely(self._write_exception, error)
        flags = StepFlag(0) if error is None else StepFlag.RAISED
        if (self.steps.did_work or rows.op_count or rows.notes or self._meetings.has_open) and not self._is_flushing:
            is_tail = not self.steps.did_work and rows.step > self._first_step
            safely(self.end_step, flags | StepFlag.TAIL if is_tail else flags)
        safely(self._sink.write_note, "extent", {"first": self._first_step, "stop": self._last_step + 1})

    def conclude_meetings(self) -> None:
        self._meetings.conclude()
        self._meetings.deliver()

    def _write_exception(self, error: BaseException) -> None:
        facts = {
            "type": type(error).__name__,
            "message": traceback.format_exception_only(error)[-1].partition(": ")[2].strip()[:2000],
            "step": self._rows.step,
            "stack": self._sources.stack_id(list(traceback.walk_tb(error.__traceback__))),
        }
        self._sink.write_note("exception", facts)
