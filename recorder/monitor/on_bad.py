"""`on_bad` for a Recorder: judges each recorded step, before its update and at its end, and responds."""

from collections.abc import Callable
from functools import partial

from torch.nn import Module
from torch.optim import Optimizer

from recorder.capture.trails.meetings import Met
from recorder.loop.listener import Listener
from recorder.monitor.copies import KeptBuffers
from recorder.monitor.debugger import open_debugger
from recorder.monitor.detector import Judge
from recorder.monitor.harm import Announcer, Harm, choose_response, report
from recorder.monitor.holding import Hold
from recorder.monitor.votes import Votes
from recorder.session import Session
from recorder.stacks.modules import modules_in_variables


class Guard(Listener):
    def __init__(self, session: Session, close: Callable[[], None]) -> None:
        self._session = session
        self._options = options = session.options
        self._close = close
        self._acts = options.on_bad != "continue"
        self._judge = Judge(session)
        self._votes = Votes(session.sink.rank, session.sink.run_id, options.rank_timeout)
        self._announcer = Announcer(partial(session.safely, session.save_step))
        self._hold = Hold()
        self._buffers: KeptBuffers | None = None
        self._unanswered: Harm | None = None  # found when its step had ended inside an op
        self._response: str | None = None
        self._has_written = False
        self._waits_for_ranks = False
        session.safely(self.begin_step)

    def begin_step(self) -> None:
        self._judge.begin_step()
        self._response, self._has_written, self._buffers = None, False, None
        if self._acts and self._session.keeps_step:
            self._buffers = KeptBuffers(self._buffer_owners())

    def met(self, met: Met) -> None:
        if news := self._judge.news_in(met):
            self._announcer.announce_meeting(self._session.rows.step, news, self._session.sink.shell_path)

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        if self._is_judging():
            self._session.safely(self._judge.before_update, gradient_scale)
            self._answer(last=False, optimizer=optimizer)
            if self._response == "skip":
                self._hold.begin(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._hold.end(zeroed=True)
        self._replace_ruined_buffers()
        self._has_written = self._has_written or self._response != "skip"
        if self._is_judging() and not self._session.steps.is_explicit:
            self._session.safely(self._judge.look)
            self._answer(last=True)

    def after_skip(self) -> None:
        if self._is_judging() and not self._session.steps.is_explicit:
            self._session.safely(self._judge.conclude)
            self._answer(last=True)
            self._replace_ruined_buffers()

    def finish_explicit_step(self) -> None:
        if self._is_judging():
            self._session.safely(self._session.marks.add_model_tensors)
            self._session.safely(self._judge.conclude)
            self._answer(last=True)

    def step_raised(self) -> None:
        self._hold.end()
        if self._acts and self._is_judging():
            self._votes.excuse()

    def end_step(self) -> bool:
        self._judge.conclude()
        self._judge.forget_recovered()
        harm = self._judge.harm
        if harm is not None and self._response is None:
            if not self._acts or (self._options.on_bad == "skip" and harm.role != "parameter"):
                self._respond(harm)
            else:
                self._unanswered = harm
                if self._votes.is_alone or self._session.steps.counts_module_calls:
                    self._session.interrupt_next_op(self.answer_late)
        if self._response == "skip" and self._buffers is not None:
            self._buffers.mend()
        return harm is not None or self._response is not None

    def answer_late(self) -> None:
        harm, self._unanswered = self._unanswered, None
        if harm is not None:
            self._respond(harm)
            self._response = None  # it was the last step's

    def leave(self) -> None:
        self._hold.end()
        if self._waits_for_ranks:
            self._votes.any(False)  # a launcher kills all ranks once one has raised, so all seal first
        if self._acts:
            self._votes.leave()

    def _replace_ruined_buffers(self) -> None:
        """A step may end only at the next one's first op, when that has already picked up its buffers."""
        if self._response == "skip" and self._buffers is not None:
            self._session.safely(self._buffers.replace_ruined)

    def _is_judging(self) -> bool:
        return self._session.is_recording and self._session.keeps_step

    def _answer(self, *, last: bool, optimizer: Optimizer | None = None) -> None:
        harm, self._unanswered = self._unanswered or self._judge.harm, None
        if self._acts:
            harm = self._votes.poll(harm, last=last)
        if harm is not None and self._response is None:
            self._respond(harm, optimizer, is_agreed=self._acts)

    def _respond(self, harm: Harm, optimizer: Optimizer | None = None, *, is_agreed: bool = False) -> None:
        session = self._session
        is_intact = not self._has_written and harm.role != "parameter" and harm.step == session.rows.step
        remarks = ("the optimizer has not written this step's update",) if is_intact and optimizer else ()
        bad_step = report(session, harm, remarks)
        self._response = "continue"  # a function that raises or closes the recorder is not asked again
        with session.paused():
            response = choose_response(self._options, bad_step)
            if is_agreed and callable(self._options.on_bad):
                response = self._votes.agree_on(response, last=optimizer is None)
            if response == "pdb":
                self._announcer.announce(bad_step, response)
                open_debugger()
                response = "skip"
        if response == "skip" and harm.role == "parameter":
            bad_step = report(session, harm, ["it is already written, so the step cannot be skipped"])
            response = "raise"
        self._response = response
        if response != "raise":
            self._announcer.announce(bad_step, response)
            return
        session.scalers.abandon_update(optimizer)
        self._waits_for_ranks = is_agreed
        buffers = self._buffers if is_intact else None
        self._close()
        if buffers is not None:
            buffers.mend()
        raise bad_step

    def _buffer_owners(self) -> list[Module]:
        roots = self._session.modules.roots() or modules_in_variables()
        return list({id(part): part for root in roots for part in root.modules() if part._buffers}.values())
