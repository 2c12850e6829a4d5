"""The context manager that `watch` returns: counts the calls, and decides what becomes of a bad one."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

from recorder import active
from recorder.loop.graphs import is_capturing
from recorder.monitor.debugger import open_debugger
from recorder.monitor.harm import Harm
from recorder.session import Session
from recorder.sink import MAX_BAD_STEPS
from recorder.tracefile import files
from recorder.tracefile.messages import warn
from recorder.watching.attempts import Attempt, AttemptRunner
from recorder.watching.batch import Batch, positional_names
from recorder.watching.checkpoint import save_state
from recorder.watching.checks import Checks
from recorder.watching.clues import Clues
from recorder.watching.history import History
from recorder.watching.inquiry import Inquiry
from recorder.watching.options import WatchOptions
from recorder.watching.reruns import StepCall, never
from recorder.watching.state import Snapshot, State

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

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
        self._next_step = self._options.first_step
        self._bad_in_a_row = 0
        self._gradients_matter = True  # until an update has used them
        self._has_saved_state = self._in_step = False
        self._open(self._given_path)
        self._is_entered = True
        return self

    def _open(self, path: Path) -> None:
        self._session: Session = active.start(self, path, self._options)
        try:
            self._follow(self._session)
        except BaseException as error:
            self._session.release()
            active.finish(self._session, error)
            raise

    def _follow(self, session: Session) -> None:
        sink = session.sink
        self.path = sink.rank.path_of(sink.given_path)
        self._monitor = monitor = session.new_monitor()
        self._votes, self._history, self._has_raised = monitor.votes, History(sink), False
        self._checks = checks = Checks(self._state, self._options.above, session.gate.caveats.gap)
        clues = Clues(self._options.tensor_budget)
        self._runner = AttemptRunner(monitor, session.detector, session.loop.scalers, self._state, checks, clues)
        self._inquiry = Inquiry(monitor, self._state, checks, self._history)
        session.stepper.steps.enter_explicit_step()
        session.stepper.steps.begin_step()
        session.gate.safely(checks.accept_present_values)
        session.loop.listeners += (clues, self._runner)
        session.loop.install()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_entered = False
        try:
            if error is None and not self._session.gate.is_closed:
                self._session.breakpoint.warn_if_missed()
            self.close(error)
        except BaseException:
            self.close(error)  # Ctrl-C may have landed before the hooks were gone
            raise
        self._votes.leave()

    def close(self, error: BaseException | None = None) -> None:
        """Seals the trace. It may be called again, and from a signal handler; later calls of the step run unwatched."""
        session = self._session
        session.release()
        if active.owner() is self:
            session.gate.safely(self._history.settle)
            active.finish(session, error)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not self._is_entered:
            raise RuntimeError("not watching: call the step inside the `with` block of `watch`")
        if self._has_raised:  # the program caught BadStep and trains on, and its trace is sealed
            self._open(self._given_path.with_stem(f"{self._given_path.stem}.from{self._next_step}"))
        if self._session.gate.is_closed:
            self._votes.leave()
            return self._step_fn(*args, **kwargs)
        if is_capturing():  # the graph's replays will run without this call
            self._session.gate.safely(self._session.gate.caveats.cuda_graph)
            return self._step_fn(*args, **kwargs)
        if self._in_step or not self._session.loop.owns_this_thread():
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
        self._session.gate.safely(self._state.refresh)
        before = self._state.snapshot(gradients_matter=self._gradients_matter)
        call = StepCall(number, self._step_fn, batch, before, self._runner, self._record, self._options.eager)
        try:
            first = call.record(self._holds) if self._options.asks_for(number) else call.run(self._holds)
        except (Exception, SystemExit) as error:
            self._inquiry.examine_error(call, error)
            raise
        self._session.gate.safely(self._history.add, number, first.loss, first.norms)
        if first.harm is not None and first.harm.is_doubtful and not self._session.gate.is_closed:
            first = self._inquiry.settle_doubt(call, first, first.harm, self._holds)
        elif first.harm is None and (first.clues or first.reads or first.news):
            self._inquiry.follow_clues(call, first)
        self._gradients_matter = not first.reached_update and not self._session.loop.scalers.skipped_last_update
        if first.harm is None or self._session.gate.is_closed:
            self._bad_in_a_row = 0
            return first.result
        result = self._handle(call, first, first.harm)
        self._bad_in_a_row += 1
        self._session.gate.safely(self._state.refresh)
        self._session.gate.safely(self._checks.accept_present_values)
        return result

    def _record(self, number: int, batch: Batch, call: Callable[[], Any]) -> Any:
        session, safely = self._session, self._session.gate.safely
        safely(session.stepper.begin_step, number)
        safely(session.stepper.steps.enter_explicit_step)
        torch.clear_autocast_cache()  # as after a rewind, so that op ids repeat
        try:
            session.window.attach()
            for name, tensor in batch.tensors:
                safely(session.marks.give_name, tensor, name)
            safely(session.evidence.save_arguments, [tensor for _, tensor in batch.tensors])
            result = call()
            safely(session.marks.add_result, result)
            session.window.detach()
        except BaseException as error:
            session.window.detach()
            safely(session.stepper.end_raised_step, error)
            raise
        safely(session.stepper.end_step)
        return result

    def _will_examine(self) -> bool:
        is_more_of_the_same = self._bad_in_a_row and self._options.on_bad == "continue"
        return self._inquiry.examined < MAX_BAD_STEPS and not is_more_of_the_same

    def _holds(self, attempt: Attempt) -> bool:
        """To continue after holding, the step must be run once more."""
        if attempt.harm is None or self._inquiry.lets_pass(attempt.harm):
            return False
        can_run_again = self._votes.in_step_with_all and not attempt.wrote and self._will_examine()
        return self._options.on_bad != "continue" or can_run_again

    def _handle(self, call: StepCall, first: Attempt, harm: Harm) -> Any:
        examines = not self._votes.any(not self._will_examine())
        if self._options.on_bad == "continue" and not examines:
            self._monitor.announcer.announce(self._monitor.report(harm), "continue")
            return first.result
        after = self._state.snapshot(gradients_matter=self._gradients_matter)
        remarks = [f"only the first {MAX_BAD_STEPS} are recorded"]
        if examines:
            remarks = self._inquiry.examine(call, first, harm, was_asked_for=self._options.asks_for(call.number))
        if first.ruin is None and not first.wrote:
            call.rewind()
            remarks += ["the weights are as they were before it", *self._save_state()]

        def close() -> None:
            call.rewind()
            self.close()
            self._has_raised = True
            self._monitor.wait_until_all_have_sealed()

        bad_step = self._monitor.report(harm, remarks)
        response = self._monitor.respond(
            bad_step,
            close,
            is_agreed=True,
            is_last_poll=True,
            instead_of_skipping=bad_step if first.ruin and first.ruin.role == "parameter" else None,
            debug=call.debug if first.ruin is None else open_debugger,
        )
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
