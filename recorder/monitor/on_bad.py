"""`on_bad` for a Recorder: asks about each step before its update and at its end, and skips it if told to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch.nn import Module
from torch.optim import Optimizer

from recorder.capture.ledger.modules import Modules
from recorder.loop.listener import Listener
from recorder.loop.scalers import Scalers
from recorder.loop.steps import Steps
from recorder.monitor.copies import KeptBuffers
from recorder.monitor.harm import Harm
from recorder.monitor.monitor import Monitor
from recorder.stacks.modules import modules_in_variables


class Judge(Protocol):
    """Finds the running step's harm."""

    harm: Harm | None

    @property
    def step(self) -> int: ...

    @property
    def is_kept(self) -> bool: ...

    @property
    def is_judging(self) -> bool: ...

    def look(self) -> None: ...

    def conclude(self) -> None: ...


@dataclass(eq=False)
class OnBad(Listener):
    _monitor: Monitor
    _judge: Judge
    _steps: Steps
    _scalers: Scalers
    _modules: Modules
    _before_next_op: Callable[[Callable[[], None]], None]  # has it called where an exception reaches the program
    _close: Callable[[], None]

    def __post_init__(self) -> None:
        self._gate, self._votes, self._hold = self._monitor.gate, self._monitor.votes, self._monitor.hold
        self._acts = self._monitor.options.on_bad != "continue"
        self._buffers: KeptBuffers | None = None
        self._unanswered: Harm | None = None  # found when its step had ended inside an op
        self._response: str | None = None
        self._has_written = False
        self._gate.safely(self.begin_step)

    def begin_step(self) -> None:
        self._response, self._has_written, self._buffers = None, False, None
        if self._acts and self._judge.is_kept:
            self._buffers = KeptBuffers(self._buffer_owners())

    def harm_met(self, news: str) -> None:
        self._monitor.tell_of_meeting(self._judge.step, news)

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        if self._judge.is_judging:
            self._answer(optimizer)
            if self._response == "skip":
                self._hold.begin(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._hold.end(zeroed=True)
        self._replace_ruined_buffers()
        self._has_written = self._has_written or self._response != "skip"
        if self._judge.is_judging and not self._steps.is_explicit:
            self._gate.safely(self._judge.look)
            self._answer()

    def after_skip(self, *, is_scaled: bool) -> None:
        if self._judge.is_judging and not self._steps.is_explicit:
            self.conclude()
            self._replace_ruined_buffers()

    def conclude(self) -> None:
        """Call when nothing more will happen in a step that is judged."""
        self._gate.safely(self._judge.conclude)
        self._answer()

    def step_raised(self) -> None:
        self._hold.end()
        if self._acts and self._judge.is_judging:
            self._votes.excuse()

    def end_step(self) -> bool:
        harm = self._judge.harm
        if harm is not None and self._response is None:
            if not self._acts or (self._monitor.options.on_bad == "skip" and harm.role != "parameter"):
                self._respond(harm)
            else:
                self._unanswered = harm
                if self._votes.is_alone or self._steps.counts_module_calls:
                    self._before_next_op(self.answer_late)
        if self._response == "skip" and self._buffers is not None:
            self._buffers.mend()
        return self._response is not None

    def answer_late(self) -> None:
        harm, self._unanswered = self._unanswered, None
        if harm is not None:
            self._respond(harm)
            self._response = None  # it was the last step's

    def leave(self) -> None:
        self._hold.end()
        self._monitor.wait_until_all_have_sealed()
        if self._acts:
            self._votes.leave()

    def _replace_ruined_buffers(self) -> None:
        """A step may end only at the next one's first op, when that has already picked up its buffers."""
        if self._response == "skip" and self._buffers is not None:
            self._gate.safely(self._buffers.replace_ruined)

    def _answer(self, optimizer: Optimizer | None = None) -> None:
        """`optimizer` is the one that is about to update."""
        harm, self._unanswered = self._unanswered or self._judge.harm, None
        if self._acts:
            harm = self._votes.poll(harm, last=optimizer is None)
        if harm is not None and self._response is None:
            self._respond(harm, optimizer, is_agreed=self._acts)

    def _respond(self, harm: Harm, optimizer: Optimizer | None = None, *, is_agreed: bool = False) -> None:
        is_intact = not self._has_written and harm.role != "parameter" and harm.step == self._judge.step
        report, buffers = self._monitor.report, self._buffers if is_intact else None

        def close() -> None:
            self._scalers.abandon_update(optimizer)
            self._close()
            if buffers is not None:
                buffers.mend()

        too_late = report(harm, ["it is already written, so the step cannot be skipped"])
        self._response = "continue"  # a function that raises or closes the recorder is not asked again
        self._response = self._monitor.respond(
            report(harm, ["the optimizer has not written this step's update"] if is_intact and optimizer else []),
            close,
            is_agreed=is_agreed,
            is_last_poll=optimizer is None,
            instead_of_skipping=too_late if harm.role == "parameter" else None,
        )

    def _buffer_owners(self) -> list[Module]:
        roots = self._modules.roots() or modules_in_variables()
        return list({id(part): part for root in roots for part in root.modules() if part._buffers}.values())
