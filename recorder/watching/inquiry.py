"""Decides whether a watched call is run again under the recorder, and notes in the trace why one is not."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from recorder.monitor.harm import Harm
from recorder.monitor.monitor import Monitor
from recorder.sink import MAX_BAD_STEPS
from recorder.tracefile import files
from recorder.watching import explanations
from recorder.watching.attempts import Attempt
from recorder.watching.checks import NOT_OVER_NUMBERS, Checks
from recorder.watching.explanations import Unreproduced
from recorder.watching.history import History
from recorder.watching.reruns import StepCall
from recorder.watching.state import State

_MAX_DOUBTS = 64


@dataclass
class Inquiry:
    monitor: Monitor
    state: State
    checks: Checks
    history: History
    examined: int = 0
    _doubts: int = 0
    _followed_clues: set[str] = field(default_factory=set)

    def lets_pass(self, harm: Harm) -> bool:
        """An inf that cannot be looked into is taken as intended."""
        is_unanswerable = self._doubts >= _MAX_DOUBTS or not self.monitor.votes.in_step_with_all
        return harm.is_doubtful and harm.kind != "nan" and is_unanswerable

    def settle_doubt(self, call: StepCall, first: Attempt, harm: Harm, holds: Callable[[Attempt], bool]) -> Attempt:
        """Lets the rules judge a recorded run. Returns the attempt that stands, with no harm if they excuse it."""
        again = first
        if not call.was_recorded:
            if self._doubts >= _MAX_DOUBTS or not self.monitor.votes.in_step_with_all:
                return first if first.held or not self.lets_pass(harm) else replace(first, harm=None)
            if first.ends_in_graph:
                return first if harm.kind == "nan" else self._excuse_unseen(first, harm)
            self._doubts += 1
            after = self.state.snapshot(gradients_matter=not first.reached_update or first.held)
            try:
                again = call.record_again()
            except Exception as error:
                self._give_up_on(harm, error)
            after.restore()
        is_unexplained = again.harm is None and harm.kind == "nan"
        if self.monitor.votes.any(again.is_confirmed) or is_unexplained or (again.harm and not again.harm.is_doubtful):
            self.checks.confirm(harm)
            return first
        if again.harm is None:
            self._note_gap(harm, "run again it held no inf, so that may have been intended")
        self.checks.excuse_doubted()
        self._announce(call)
        if self.monitor.votes.any(first.held) and not self.monitor.votes.any(first.wrote):
            call.rewind()
            return call.run(holds)
        return replace(first, harm=None)

    def follow_clues(self, call: StepCall, first: Attempt) -> None:
        """A call that trained is not run again for what it read, since that would repeat its logging in a sound run."""
        if call.was_recorded:
            self._announce(call)
        elif first.clues - self._followed_clues and self._may_record_alone(first):
            self._followed_clues |= first.clues
            self._record_aside(call)
        else:
            for clue in first.clues or first.reads:
                self.monitor.gate.caveats.unseen(
                    f"an inf or nan was met at {clue}, in a call that `watch` did not record"
                )

    def examine_error(self, call: StepCall, error: BaseException) -> None:
        if call.latest is None or isinstance(error, NOT_OVER_NUMBERS) or self.monitor.gate.is_closed:
            return
        if call.was_recorded:
            self._announce(call)
        elif self._may_record_alone(call.latest):
            self._record_aside(call)
        else:
            name = type(error).__name__
            self.monitor.gate.caveats.gap(
                f"step {call.number} raised {name}, and was not run again to see why", once_for=name
            )

    def examine(self, call: StepCall, first: Attempt, harm: Harm, *, was_asked_for: bool) -> list[str]:
        """Puts the bad step in the trace, or the reason why it is not there, and returns what to tell the user."""
        self._count_in()
        if was_asked_for:
            return []
        if first.ends_in_graph:
            return self._note_unreproduced(harm, explanations.in_graph(harm))
        if first.ruin is not None and (first.wrote or harm.is_lasting):
            explain = explanations.by_update if first.wrote else explanations.earlier
            return self._note_unreproduced(first.ruin, explain(first.ruin))
        if not self.monitor.votes.in_step_with_all:
            return self._note_gap(harm, "not every rank could run it again")
        try:
            unreproduced = call.why_unreproduced(first, call.record_again(), harm, self.monitor.votes)
        except Exception as error:
            return self._give_up_on(harm, error)
        if first.ruin is not None:
            return self._note_unreproduced(first.ruin, explanations.earlier(first.ruin))
        return self._note_unreproduced(harm, unreproduced) if unreproduced else []

    def _excuse_unseen(self, first: Attempt, harm: Harm) -> Attempt:
        self._note_gap(harm, "it replays a CUDA graph, so nothing shows whether that was intended")
        self.checks.excuse_doubted()
        return replace(first, harm=None)

    def _count_in(self) -> None:
        self.examined += 1
        self.monitor.gate.safely(self.history.settle)

    def _may_record_alone(self, first: Attempt) -> bool:
        return self.monitor.sink.rank.world_size == 1 and not first.wrote and self.examined < MAX_BAD_STEPS

    def _record_aside(self, call: StepCall) -> None:
        """Records the call, and leaves the run as its first attempt did."""
        self._count_in()
        try:
            after = self.state.snapshot(gradients_matter=True)
            with suppress(Exception, SystemExit):  # the trace has it
                call.record_again()
            after.restore()
        except RuntimeError as error:  # a device's assert leaves it unusable
            self.monitor.gate.caveats.gap(f"step {call.number} could not be run again: {files.reason(error)[:200]}")
        self._announce(call)

    def _announce(self, call: StepCall) -> None:
        for news in call.latest.news if call.latest else ():
            self.monitor.tell_of_meeting(call.number, news)

    def _give_up_on(self, harm: Harm, error: Exception) -> list[str]:
        if not self.monitor.votes.is_alone:  # the others may be waiting for this rank in a collective
            raise error
        return self._note_gap(harm, f"run again, it raised {type(error).__name__}: {files.reason(error)[:200]}")

    def _note_unreproduced(self, harm: Harm, unreproduced: Unreproduced) -> list[str]:
        self.monitor.gate.safely(self.monitor.sink.write_note, "unreproduced", unreproduced.facts(harm))
        return [unreproduced.message]

    def _note_gap(self, harm: Harm, reason: str) -> list[str]:
        self.monitor.gate.caveats.gap(explanations.not_run_again(harm, reason))
        return [f"it was not recorded: {reason}"]
