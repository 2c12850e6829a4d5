"""The ways to run one call of a watched step: plainly, under the recorder, or to find out why it did not repeat."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from recorder.monitor.debugger import open_debugger
from recorder.monitor.harm import Harm
from recorder.monitor.votes import Votes
from recorder.watching import explanations
from recorder.watching.attempts import Attempt, AttemptRunner
from recorder.watching.batch import Batch
from recorder.watching.explanations import Unreproduced
from recorder.watching.state import Snapshot


def always(attempt: Attempt) -> bool:
    return True


def never(attempt: Attempt) -> bool:
    return False


@dataclass(eq=False)
class StepCall:
    number: int
    _step_fn: Callable[..., Any]
    _batch: Batch
    _before: Snapshot
    _runner: AttemptRunner
    _record: Callable[[int, Batch, Callable[[], Any]], Any]  # runs a call as the recorded step of that number
    _is_eager: bool

    def __post_init__(self) -> None:
        self.was_recorded = False
        self.latest: Attempt | None = None  # also of a run that raised
        self._recorded_again: Attempt | None = None

    def rewind(self) -> None:
        self._before.restore()
        self._batch.restore()

    def run(self, holds: Callable[[Attempt], bool], on_harm: Callable[[], None] | None = None) -> Attempt:
        self.latest = Attempt(self._before, holds, on_harm)
        return self._runner.run(self._call, self.latest)

    def record(self, holds: Callable[[Attempt], bool]) -> Attempt:
        self.was_recorded, self.latest = True, Attempt(self._before, holds)
        return self._runner.run(lambda: self._record(self.number, self._batch, self._call), self.latest)

    def record_again(self) -> Attempt:
        """From the state before it, and with the update held back. A trace has each step once, so this is done once."""
        if self._recorded_again is None:
            if self.was_recorded:
                raise RuntimeError("its recorded run did not end")
            self.rewind()
            self._recorded_again = self.record(always)
        return self._recorded_again

    def why_unreproduced(self, first: Attempt, again: Attempt, harm: Harm, votes: Votes) -> Unreproduced | None:
        """None if the step went bad under the recorder too."""
        if again.harm is not None:
            return explanations.stuck(harm) if harm.kind == "stuck" else None
        if votes.any(first.wrote):
            return explanations.after_update(harm)
        self.rewind()
        went_bad_again = votes.in_step_with_all and self.run(always).harm is not None
        if went_bad_again and self._is_eager and explanations.has_compiled_code():
            return explanations.compiled_only(harm)
        return explanations.nondeterministic(harm, went_bad_again=went_bad_again)

    def debug(self) -> None:
        """Runs the step again as far as its harm, and opens the debugger there, or else after it."""
        self.rewind()
        with torch.compiler.set_stance("force_eager") if self._is_eager else nullcontext():
            attempt = self.run(always, open_debugger)
        if attempt.on_harm is not None:
            open_debugger()

    def _call(self) -> Any:
        return self._step_fn(*self._batch.args, **self._batch.kwargs)
