"""The context manager that `watch` returns: counts the calls, and decides what becomes of a bad one."""

import os
from bdb import BdbQuit
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

from recorder import active
from recorder.capture.session import Session
from recorder.guarding.breakpoint import Breakpoint
from recorder.guarding.debugger import open_debugger
from recorder.guarding.harm import Announcer, Harm, choose_response, report
from recorder.guarding.votes import Votes
from recorder.sink import MAX_BAD_STEPS
from recorder.tracefile import files
from recorder.tracefile.messages import warn
from recorder.watching import explanations
from recorder.watching.batch import Batch, positional_names
from recorder.watching.checkpoint import save_state
from recorder.watching.checks import Checks
from recorder.watching.explanations import Unreproduced
from recorder.watching.history import History
from recorder.watching.options import WatchOptions
from recorder.watching.reruns import StepCall, never
from recorder.watching.sentry import Attempt, Sentry
from recorder.watching.state import Snapshot, State

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAX_DOUBTS = 64
# A step that raised one of these is not run again.
_NOT_OVER_NUMBERS = (
    *(OSError, MemoryError, torch.OutOfMemoryError, StopIteration, BdbQuit),
    *(ImportError, NameError, AttributeError, TypeError, KeyError),
)
_SKIPS_THAT_REWIND_GENERATORS = 2  # after that many in a row, the random numbers may be what is bad


def watch(
    step_fn: Callable[Arguments, Result], path: str | os.PathLike[str], state: Sequence[Any], **options: Any
) -> "Watcher[Arguments, Result]":
    """Runs `step_fn` at full speed, and records only a call that goes bad. docs/long-runs.md lists the options.

    >>> with watch(train_step, "run.h5", state=[model, optimizer, scaler, scheduler]) as step:
    ...     for batch in loader:
    ...         step(batch)
    """
    if not callable(step_fn):
        raise TypeError(f"`step_fn` must be a function that runs one step, not {type(step_fn).__name__}")
    return Watcher(step_fn, Path(path), State(state), WatchOptions.from_keywords(options))


class Watcher(Generic[Arguments, Result]):
    def __init__(self, step_fn: Callable[Arguments, Result], path: Path, state: State, options: WatchOptions) -> None:
        self._step_fn = step_fn
        self._argument_names = positional_names(step_fn)
        self._given_path = self.path = path
        self._state = state
        self._options = options
        self._is_entered = False

    def __enter__(self) -> "Watcher[Arguments, Result]":
        self._announcer = Announcer()
        self._followed_clues: set[str] = set()
        self._doubts = 0
        self._next_step = self._options.first_step
        self._bad_in_a_row = self._examined = 0
        self._gradients_matter = True  # until an update has used them
        self._has_saved_state = self._in_step = False
        self._open(self._given_path)
        self._is_entered = True
        return self

    def _open(self, path: Path) -> None:
        self._session: Session = active.start(self, path, self._options)
        try:
            self._follow(self._session, path)
        except BaseException as error:
            self._session.release()
            self._session.listener.leave()
            active.finish(self._session, error)
            raise

    def _follow(self, session: Session, path: Path) -> None:
        sink = session.sink
        self.path = sink.rank.path_of(sink.given_path)
        self._checks = Checks(self._state, self._options.above, session.report_gap)
        self._votes = Votes(sink.rank, sink.run_id, self._options.rank_timeout)
        self._sentry = session.listener = Sentry(session, self._state, self._checks, self._votes)
        self._breakpoint = Breakpoint(session)
        self._history = History()
        self._has_raised = False
        session.steps.enter_explicit_step()
        session.steps.begin_step()
        session.safely(self._checks.accept_present_values)
        session.open()
        self._sentry.install()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_entered = False
        try:
            if error is None and not self._session.is_closed:
                self._breakpoint.warn_if_missed()
            self.close(error)
        except BaseException:
            self.close(error)  # Ctrl-C may have landed before the hooks were gone
            raise
        self._votes.leave()

    def close(self, error: BaseException | None = None) -> None:
        """Seals the trace. It may be called again, and from a signal handler; later calls of the step run unwatched."""
        session = self._session
        session.release()
        self._sentry.leave()
        if active.owner() is self:
            session.safely(self._history.move_to, session.sink)
            active.finish(session, error)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not self._is_entered:
            raise RuntimeError("not watching: call the step inside the `with` block of `watch`")
        if self._has_raised:  # the program caught BadStep and trains on, and its trace is sealed
            self._open(self._given_path.with_stem(f"{self._given_path.stem}.from{self._next_step}"))
        if self._session.is_closed:
            self._votes.leave()
            return self._step_fn(*args, **kwargs)
        if self._in_step or not self._session.owns_this_thread():
            raise RuntimeError("a watched step cannot be called from inside itself, or from another thread")
        batch = Batch(self._argument_names, args, kwargs, self._options.tensor_budget)
        number = self._checks.step = self._session.rows.step = self._next_step
        self._next_step += 1
        self._in_step = True
        try:
            return cast(Result, self._run(number, batch))
        finally:
            self._in_step = False

    def _run(self, number: int, batch: Batch) -> Any:
        self._session.safely(self._state.refresh)
        before = self._state.snapshot(gradients_matter=self._gradients_matter)
        call = StepCall(self._session, self._sentry, self._step_fn, number, batch, before)
        try:
            first = call.record(self._holds) if self._options.asks_for(number) else call.run(self._holds)
        except (Exception, SystemExit) as error:
            self._examine_error(call, error)
            raise
        self._history.add(number, first.loss, first.norms)
        if first.harm is not None and first.harm.is_doubtful and not self._session.is_closed:
            first = self._settle_doubt(call, first, first.harm)
        elif first.harm is None and (first.clues or first.reads or first.news):
            self._follow_clues(call, first)
        self._gradients_matter = not first.reached_update and not self._session.scalers.skipped_last_update
        if first.harm is None or self._session.is_closed:
            self._bad_in_a_row = 0
            return first.result
        result = self._handle(call, first, first.harm)
        self._bad_in_a_row += 1
        self._session.safely(self._state.refresh)
        self._session.safely(self._checks.accept_present_values)
        return result

    def _settle_doubt(self, call: StepCall, first: Attempt, harm: Harm) -> Attempt:
        """Lets the rules judge a recorded run. Returns the attempt that stands, with no harm if they excuse it."""
        is_recorded, again = self._options.asks_for(call.number), first
        self._doubts += 1
        if not is_recorded:
            if self._doubts > _MAX_DOUBTS or not self._votes.in_step_with_all:
                return first if harm.kind == "nan" or first.held else replace(first, harm=None)
            after = self._state.snapshot(gradients_matter=not first.reached_update or first.held)
            try:
                again = call.record_again()
            except Exception as error:
                self._give_up_on(harm, error)
            after.restore()
        is_unexplained = again.harm is None and harm.kind == "nan"
        if self._votes.any(again.is_confirmed) or is_unexplained or (again.harm and not again.harm.is_doubtful):
            return first
        self._checks.excuse_doubted()
        self._announce(call, again)
        if self._votes.any(first.held) and not self._votes.any(first.wrote):
            call.rewind()
            return call.run(self._holds)
        return replace(first, harm=None)

    def _follow_clues(self, call: StepCall, first: Attempt) -> None:
        """A call that trained is not run again for what it read, since that would repeat its logging in a sound run."""
        session, new = self._session, first.clues - self._followed_clues
        if self._options.asks_for(call.number):
            self._announce(call, first)
        elif new and self._may_record_alone(first):
            self._followed_clues |= new
            self._record_aside(call)
        else:
            for clue in first.clues or first.reads:
                session.report_unseen(f"an inf or nan was met at {clue}, in a call that `watch` did not record")

    def _examine_error(self, call: StepCall, error: BaseException) -> None:
        first = self._sentry.latest
        if first is None or isinstance(error, _NOT_OVER_NUMBERS) or self._session.is_closed:
            return
        if call.was_recorded:
            self._announce(call, first)
        elif self._may_record_alone(first):
            self._record_aside(call)
        else:
            what = f"step {call.number} raised {type(error).__name__}"
            self._session.report_gap(f"{what}, and could not be run again to see why", once_for=type(error).__name__)

    def _may_record_alone(self, first: Attempt) -> bool:
        return self._session.sink.rank.world_size == 1 and not first.wrote and self._examined < MAX_BAD_STEPS

    def _record_aside(self, call: StepCall) -> None:
        """Records the call, and leaves the run as its first attempt did."""
        self._examined += 1
        self._session.safely(self._history.move_to, self._session.sink)
        try:
            after = self._state.snapshot(gradients_matter=True)
            with suppress(Exception, SystemExit):  # the trace has it
                call.record_again()
            after.restore()
        except RuntimeError as error:  # a device's assert leaves it unusable
            self._session.report_gap(f"step {call.number} could not be run again: {files.reason(error)[:200]}")
        if self._sentry.latest is not None:
            self._announce(call, self._sentry.latest)

    def _announce(self, call: StepCall, recorded: Attempt) -> None:
        for news in recorded.news:
            self._announcer.announce_meeting(call.number, news, self._session.sink.shell_path)

    def _will_examine(self) -> bool:
        return self._examined < MAX_BAD_STEPS and not (self._bad_in_a_row and self._options.on_bad == "continue")

    def _holds(self, attempt: Attempt) -> bool:
        """To continue after holding, the step must be run once more."""
        if attempt.harm is None or (
            attempt.harm.is_doubtful and attempt.harm.kind != "nan" and self._doubts >= _MAX_DOUBTS
        ):
            return False
        can_run_again = self._votes.in_step_with_all and not attempt.wrote and self._will_examine()
        return self._options.on_bad != "continue" or can_run_again

    def _handle(self, call: StepCall, first: Attempt, harm: Harm) -> Any:
        examines = not self._votes.any(not self._will_examine())
        if self._options.on_bad == "continue" and not examines:
            self._announcer.announce(report(self._session, harm), "continue")
            return first.result
        after = self._state.snapshot(gradients_matter=self._gradients_matter)
        remarks = self._examine(call, first, harm) if examines else [f"only the first {MAX_BAD_STEPS} are recorded"]
        if first.ruin is None and not first.wrote:
            call.rewind()
            remarks += ["the weights are as they were before it", *self._save_state()]
        bad_step = report(self._session, harm, remarks)
        response = choose_response(self._options, bad_step)
        if callable(self._options.on_bad):
            response = self._votes.agree_on(response, last=True)
        if response == "pdb":
            self._announcer.announce(bad_step, response)
            if first.ruin is not None or not call.debug(eagerly=self._options.eager):
                open_debugger()
            response = "skip"
        if response == "raise" or (response == "skip" and first.ruin and first.ruin.role == "parameter"):
            call.rewind()
            self.close()
            self._has_raised = True
            self._votes.any(False)  # a launcher kills all ranks once one has raised, so all seal first
            raise bad_step
        self._announcer.announce(bad_step, response)
        return self._skip(call, first, after) if response == "skip" else self._continue(call, first, after)

    def _skip(self, call: StepCall, first: Attempt, after: Snapshot) -> Any:
        call.rewind()
        if self._bad_in_a_row >= _SKIPS_THAT_REWIND_GENERATORS:
            after.restore_generators()
        return first.result

    def _continue(self, call: StepCall, first: Attempt, after: Snapshot) -> Any:
        """Leaves the run as it would be unwatched."""
        if self._votes.any(first.held) and not self._votes.any(first.wrote) and self._votes.in_step_with_all:
            call.rewind()
            return call.run(never).result
        after.restore()
        return first.result

    def _examine(self, call: StepCall, first: Attempt, harm: Harm) -> list[str]:
        """Puts the bad step in the trace, or the reason why it is not there, and returns what to tell the user."""
        session = self._session
        self._examined += 1
        session.safely(self._history.move_to, session.sink)
        if self._options.asks_for(call.number):
            return []
        if first.ruin is not None and (first.wrote or harm.is_lasting):
            explain = explanations.by_update if first.wrote else explanations.earlier
            return self._note_unreproduced(first.ruin, explain(first.ruin))
        if not self._votes.in_step_with_all:
            return self._note_gap(harm, "not every rank could run it again")
        try:
            unreproduced = call.why_unreproduced(first, call.record_again(), harm, self._votes)
        except Exception as error:
            return self._give_up_on(harm, error)
        if first.ruin is not None:
            return self._note_unreproduced(first.ruin, explanations.earlier(first.ruin))
        return self._note_unreproduced(harm, unreproduced) if unreproduced else []

    def _give_up_on(self, harm: Harm, error: Exception) -> list[str]:
        if not self._votes.is_alone:  # the others may be waiting for this rank in a collective
            raise error
        return self._note_gap(harm, f"run again, it raised {type(error).__name__}: {files.reason(error)[:200]}")

    def _note_unreproduced(self, harm: Harm, unreproduced: Unreproduced) -> list[str]:
        facts = {"step": harm.step, "role": harm.role, "name": harm.name, "rank": harm.rank, **unreproduced._asdict()}
        self._session.safely(self._session.sink.write_note, "unreproduced", facts)
        return [unreproduced.message]

    def _note_gap(self, harm: Harm, reason: str) -> list[str]:
        self._session.report_gap(explanations.not_run_again(harm, reason))
        return [f"it was not recorded: {reason}"]

    def _save_state(self) -> list[str]:
        if not self._options.save_state or self._has_saved_state:
            return []
        self._has_saved_state = True
        try:
            path = save_state(self._state.items, self._session.sink.path, overwrite=self._options.overwrite)
        except Exception as error:
            warn(f"the state could not be saved: {files.reason(error)}")
            return []
        return [f"they are saved in {files.shown(self.path.with_name(path.name))}"]
