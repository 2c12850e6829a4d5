"""The way of a `Recorder` with `watch=True`. The session records only replays; the live run has a loop of its own."""

import os
import sys
import weakref
from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from recorder.capture.hooks.starts import Starts
from recorder.capture.steps.marks import result_parts
from recorder.loop.loop import Loop
from recorder.monitor.on_bad import OnBad
from recorder.rules.harm import LOSS, How
from recorder.session import Session
from recorder.taping.boxes import Boxes
from recorder.taping.inquest import Inquest
from recorder.taping.lookout import Lookout
from recorder.taping.losses import Losses
from recorder.taping.places import Places
from recorder.taping.replays import Replays
from recorder.taping.stage import Stage
from recorder.taping.tape import Why
from recorder.watching.history import History

_runs: "set[weakref.ref[WatchedRun]]" = set()


class WatchedRun:
    def __init__(self, session: Session, close: Callable[[], None]) -> None:
        self._session, self._safely = session, session.gate.safely
        self._loop = loop = Loop(lambda: False)
        self._history = history = History(session.sink)
        self._stage = stage = Stage(session.loop)
        self._replays = replays = Replays(session, stage, places := Places())
        monitor = session.new_monitor()
        inquest = Inquest(session, monitor, stage, replays, history)
        self._lookout = lookout = Lookout(session, loop, places, inquest, history, replays.close_step)
        self._taper, self._boxes = lookout.taper, Boxes(lookout.taper, stage.keep)
        parts = lookout, lookout.steps, loop.scalers, session.modules
        self._on_bad = OnBad(monitor, *parts, lookout.taper.before_next_call, close)
        loop.listeners += (lookout, Losses(lookout.note_loss), self._on_bad)
        loop.listeners.append(Starts(session.gate, session.sink, session.modules, lambda: lookout.step))
        session.loop.listeners.append(replays)
        self._hook: torch.utils.hooks.RemovableHandle | None = None
        self._is_concluded = False
        _runs.add(weakref.ref(self, _runs.discard))

    @property
    def was_idle(self) -> bool:
        return self._lookout.step == self._session.options.first_step and not self._lookout.steps.did_work

    def start(self) -> None:
        self._session.loop.install()  # now, since a replay begins while torch goes through the optimizers' hooks
        self._session.loop.close()
        self._loop.install()
        self._boxes.install()
        self._hook = register_module_parameter_registration_hook(self._parameter_registered)
        self._taper.start()

    def release(self) -> None:
        self._taper.stop()
        if self._hook is not None:
            self._hook.remove()
        if self._is_concluded or self._session.gate.is_closed:  # as in a forked rank
            self._remove_patches()

    def conclude(self, error: BaseException | None) -> None:
        """The last tape may need a replay, and that needs the patches."""
        lookout = self._lookout
        try:
            lookout.finish_run(error)
            self._loop.end_step()
        finally:
            self._is_concluded = True
            self._loop.close()
            self._remove_patches()
        if lookout.steps.did_work or self.was_idle:
            self._safely(self._history.add, lookout.step, *lookout.vitals())
        self._safely(self._history.settle)
        if self._replays.last_step != lookout.step:
            self._replays.close_step()
            self._safely(self._session.stepper.begin_step, lookout.step)

    def leave(self) -> None:
        self._loop.leave()

    def answer_late(self) -> None:
        self._on_bad.answer_late()

    def save(self) -> None:
        self._safely(self._history.save)

    def begin_step(self, number: int | None) -> None:
        self._lookout.steps.enter_explicit_step()
        self._renumber(number)

    def end_step(self, error: BaseException | None) -> None:
        if not self._lookout.is_judging:
            return
        try:
            if error is None:
                self._lookout.check_if_needed()
                self._on_bad.conclude()
            else:
                self._on_bad.step_raised()
                self._lookout.check(error=error)
        finally:
            if self._lookout.is_judging:
                self._lookout.finish_step()

    def begin_batch(self, next_step: int | None) -> None:
        self._renumber(next_step)

    def end_batch(self) -> None:
        """Evaluation is checked every few calls of the model."""

    def name(self, target: torch.Tensor | torch.nn.Module, name: str) -> None:
        give_name = self._session.marks.give_name
        if self._stage.is_this_thread() or isinstance(target, torch.nn.Module):
            if self._session.gate.is_recording or isinstance(target, torch.nn.Module):
                self._safely(give_name, target, name)
        elif isinstance(target, torch.nn.Parameter):
            self._replays.names[id(target)] = target, name
        else:
            self._taper.note(self.name, (target, name), sys._getframe())

    def add_result(self, result: object) -> None:
        """After an update the loss has been judged, and what the step returns is only read."""
        if self._stage.is_this_thread():
            if self._session.gate.is_recording:
                self._safely(self._session.marks.add_result, result)
        elif not self._lookout.has_updated:
            self._taper.note(self.add_result, (result,), sys._getframe(), Why.MET)
        else:
            for name, part in result_parts(LOSS, result):
                if isinstance(part, torch.Tensor) and name != LOSS:
                    self.hand_over(name, part)

    def hand_over(self, name: str, tensor: torch.Tensor, how: How = How.RETURNED) -> None:
        self._taper.note(self._session.readouts.note, (how, tensor, name), sys._getframe(), Why.MET)

    def _remove_patches(self) -> None:
        self._boxes.remove()
        self._loop.remove()
        self._session.release()

    def _renumber(self, number: int | None) -> None:
        if number is not None and number > self._lookout.step:
            self._lookout.step = number

    def _parameter_registered(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if not torch.compiler.is_compiling():
            self._lookout.model_is_being_built()


def _stop_in_child() -> None:
    """A forked DataLoader worker inherits the mode."""
    for run in filter(None, [reference() for reference in list(_runs)]):
        run._taper.stop()
        run._loop.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
