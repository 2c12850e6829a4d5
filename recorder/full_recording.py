"""The way of a `Recorder` that records every op of the live run."""

from collections.abc import Callable

import torch

from recorder.monitor.on_bad import OnBad
from recorder.rules.harm import How
from recorder.session import Session


class FullRecording:
    def __init__(self, session: Session, close: Callable[[], None]) -> None:
        self._session, self._safely, self._stepper = session, session.gate.safely, session.stepper
        parts = session.detector, session.stepper.steps, session.loop.scalers, session.modules
        self._on_bad = OnBad(session.new_monitor(), *parts, session.gate.interrupt_next_op, close)

    @property
    def was_idle(self) -> bool:
        return self._stepper.was_idle

    def start(self) -> None:
        self._session.loop.listeners.append(self._on_bad)
        self._session.loop.install()
        self._session.window.attach()

    def release(self) -> None:
        self._session.release()

    def conclude(self, error: BaseException | None) -> None:
        """The session does it all as it closes."""

    def leave(self) -> None:
        self._session.loop.leave()

    def answer_late(self) -> None:
        self._session.breakpoint.warn_if_missed()
        self._on_bad.answer_late()

    def save(self) -> None:
        self._session.sink.save_held()  # without the gate's lock, which a wait for the device may hold

    def begin_step(self, number: int | None) -> None:
        self._safely(self._stepper.steps.enter_explicit_step)
        if number is not None:
            self._safely(self._stepper.renumber, number)
        self._session.window.follow()

    def end_step(self, error: BaseException | None) -> None:
        try:
            if error is None:
                self._end_finished_step()
            else:
                self._on_bad.step_raised()
                self._safely(self._stepper.end_raised_step, error)
        finally:
            self._session.window.follow()

    def _end_finished_step(self) -> None:
        try:
            if self._session.detector.is_judging:
                self._safely(self._session.marks.add_model_tensors)
                self._on_bad.conclude()
        finally:
            self._safely(self._stepper.end_step)

    def begin_batch(self, next_step: int | None) -> None:
        if next_step is not None:
            self._safely(self._stepper.renumber, next_step)
            self._session.window.follow()
        self._safely(self._stepper.begin_batch)

    def end_batch(self) -> None:
        self._safely(self._stepper.end_batch)

    def name(self, target: torch.Tensor | torch.nn.Module, name: str) -> None:
        if self._session.gate.is_recording or isinstance(target, torch.nn.Module | torch.nn.Parameter):
            self._safely(self._session.marks.give_name, target, name)

    def add_result(self, result: object) -> None:
        if self._session.gate.is_recording:
            self._safely(self._session.marks.add_result, result)

    def hand_over(self, name: str, tensor: torch.Tensor, how: How = How.RETURNED) -> None:
        self._session.readouts.note(how, tensor, name)
