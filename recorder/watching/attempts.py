"""Runs the step once, checking it before each update and at its end, and holds a bad update back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.loop.framework import Framework
from recorder.loop.listener import Backward, Listener
from recorder.loop.scalers import Scaler, Scalers, is_stuck
from recorder.monitor.detector import HarmDetector
from recorder.monitor.harm import Harm
from recorder.monitor.holding import parameters_of
from recorder.monitor.monitor import Monitor
from recorder.watching.checks import Checks
from recorder.watching.clues import Clues
from recorder.watching.state import Snapshot, State, keep_scaler, keep_settings


@dataclass
class Attempt:
    """One run of the step."""

    before: Snapshot
    holds: Callable[["Attempt"], bool]  # asked before each update
    on_harm: Callable[[], None] | None = None  # called as early as can be, while the step's frames are alive
    result: Any = None
    harm: Harm | None = None  # the first, as the ranks agreed
    ruin: Harm | None = None  # to parameters or optimizer state that cannot be put back
    loss: float | None = None
    norms: dict[str, float] = field(default_factory=dict)
    reached_update: bool = False
    wrote: bool = False
    held: bool = False
    ends_in_graph: bool = False  # a CUDA graph, in which an update would be neither seen nor held
    clues: set[str] = field(default_factory=set)  # of a call with no backward pass
    reads: list[str] = field(default_factory=list)  # the lines that read an inf or a nan
    # What the rules make of a run that is recorded:
    is_confirmed: bool = False
    news: list[str] = field(default_factory=list)


@dataclass(eq=False)
class AttemptRunner(Listener):
    _monitor: Monitor
    _detector: HarmDetector
    _scalers: Scalers
    _state: State
    _checks: Checks
    _clues: Clues

    def __post_init__(self) -> None:
        self._gate, self._votes, self._hold = self._monitor.gate, self._monitor.votes, self._monitor.hold
        self._attempt: Attempt | None = None
        self._found: Harm | None = None  # on this rank
        self._losses: list[tuple[torch.Tensor, bool]] = []  # not yet read, each with whether it may be scaled
        self._ran_backward = False

    def run(self, step: Callable[[], Any], attempt: Attempt) -> Attempt:
        self._attempt, self._found, self._losses, self._ran_backward = attempt, None, [], False
        self._scalers.scaled_this_step = False
        self._checks.begin_run()
        self._clues.begin_call()
        has_written = self._state.notice_writes()
        try:
            attempt.result = step()
            attempt.reads = list(self._clues.lines)
            if not self._ran_backward:
                self._gate.safely(lambda: attempt.clues.update(self._clues.found()))
        except BaseException:
            self._votes.excuse()
            raise
        finally:
            self._attempt = None
            self._hold.end()
            self._clues.stop()
            attempt.wrote = attempt.wrote or has_written() or attempt.ends_in_graph
        self._gate.safely(self._check_end, attempt)
        attempt.ruin = self._votes.poll(attempt.ruin or self._found, last=True)
        attempt.harm = _surest(attempt.harm, self._own_if_alone(), attempt.ruin)
        if attempt.ruin is not None and not attempt.ruin.is_lasting:
            attempt.ruin = None
        return attempt

    def harm_met(self, news: str) -> None:
        if self._attempt is not None:
            self._attempt.news.append(news)

    def end_step(self) -> bool:
        if self._attempt is not None:
            self._attempt.is_confirmed = self._detector.harm is not None
        self._detector.forget()
        return True

    def before_backward(self, backward: Backward) -> None:
        if self._attempt is not None and not backward.is_nested:
            self._ran_backward = True
            if backward.accumulates and not self._scalers.scaled_this_step:
                self._see_losses(self._attempt, backward.roots, is_scaled=self._is_scaled())

    def after_backward(self, backward: Backward) -> None:
        if self._attempt is not None:
            self._attempt.ends_in_graph = False  # it was a part of the model

    def before_graph_replay(self) -> None:
        if self._attempt is not None:
            self._attempt.ends_in_graph = True

    def framework_called(self, framework: Framework) -> None:
        if self._attempt is not None:
            self._adopt_scaler(self._attempt, framework)

    def loss_released(self, loss: torch.Tensor) -> None:
        if (attempt := self._attempt) is not None:
            self._gate.safely(lambda: self._see_losses(attempt, [loss.clone()], is_scaled=False))

    def after_skip(self, *, is_scaled: bool) -> None:
        if self._attempt is not None and not is_scaled:
            self._gate.safely(self._check_losses, self._attempt)
            self._note(Harm(self._checks.step, "gradient", "", "refused"))

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        if (attempt := self._attempt) is not None:
            self._adopt_scaler(attempt, scaler)
            self._see_losses(attempt, loss if isinstance(loss, list | tuple) else [loss], is_scaled=False)

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        if (attempt := self._attempt) is None:
            return
        if self._state.adopt(optimizer):
            attempt.before.restores.append(keep_settings(optimizer))
        self._gate.safely(self._check_update, attempt, optimizer, gradient_scale)
        self._report_early(attempt)
        agreed = self._votes.poll(self._found, last=False)
        attempt.harm = _surest(attempt.harm, agreed)
        if gradient_scale is not None:
            attempt.reached_update = True
            if attempt.held or attempt.holds(attempt):
                attempt.held = True
                self._hold.begin(optimizer)
            else:
                attempt.wrote = True

    def after_update(self, optimizer: Optimizer) -> None:
        self._hold.end()

    def _adopt_scaler(self, attempt: Attempt, scaler: Scaler) -> None:
        if self._state.adopt(scaler):
            attempt.before.restores.append(keep_scaler(scaler))

    def _own_if_alone(self) -> Harm | None:
        return self._found if self._monitor.sink.rank.world_size == 1 else None

    def _is_scaled(self) -> bool:
        return any(scaler.is_enabled() for scaler in self._state.scalers)

    def _see_losses(self, attempt: Attempt, losses: Sequence[Any], *, is_scaled: bool) -> None:
        """They are read later, so that the device is not waited for between forward and backward."""
        self._losses += [(loss, is_scaled) for loss in losses if isinstance(loss, torch.Tensor)]
        if attempt.on_harm is not None:
            self._gate.safely(self._check_losses, attempt)
            self._report_early(attempt)

    def _report_early(self, attempt: Attempt) -> None:
        if self._found is not None and attempt.on_harm is not None:
            on_harm, attempt.on_harm = attempt.on_harm, None
            on_harm()

    def _note(self, harm: Harm | None) -> None:
        self._found = _surest(self._found, harm)

    def _check_losses(self, attempt: Attempt) -> None:
        losses, self._losses = self._losses, []
        for tensor, is_scaled in losses:
            if tensor.numel() != 1:
                self._note(self._checks.root(tensor))
                continue
            loss = self._checks.number(tensor)
            self._note(self._checks.loss(loss, is_scaled=is_scaled))
            if not is_scaled:
                attempt.loss = loss + (attempt.loss or 0.0)

    def _check_update(self, attempt: Attempt, optimizer: Optimizer, gradient_scale: float | None) -> None:
        self._state.refresh_within_call()
        self._check_losses(attempt)
        in_buffers = self._checks.buffers()  # first, since reading the gradients empties the cache
        if gradient_scale is not None:
            norms, harm = self._checks.gradients(parameters_of(optimizer), gradient_scale)
            attempt.norms |= norms
            self._note(harm)
        self._note(in_buffers)

    def _check_end(self, attempt: Attempt) -> None:
        state, checks = self._state, self._checks
        state.refresh_within_call()
        self._check_losses(attempt)
        returned_loss, harm = checks.result(attempt.result, ran_backward=self._ran_backward)
        attempt.loss = attempt.loss if returned_loss is None else returned_loss
        self._note(harm)
        if self._ran_backward and not attempt.reached_update:
            self._check_gradients_left(attempt)
        self._note(checks.buffers())
        # All that can be done before the parameters are read, which empties the cache.
        reads_state = attempt.wrote and checks.may_state_overflow(max(attempt.norms.values(), default=0.0))
        attempt.norms = {name: attempt.norms.get(name, math.nan) for name, _ in state.parameters}
        harm = checks.parameters(were_updated=attempt.wrote)
        if (harm is None or harm.is_doubtful) and reads_state:
            harm = _surest(harm, checks.optimizer_state())
        if harm is not None and (harm.role == "state" or state.is_optimized(dict(state.parameters)[harm.name])):
            attempt.ruin = replace(harm, is_lasting=True)
        else:
            self._note(harm)

    def _check_gradients_left(self, attempt: Attempt) -> None:
        """No optimizer took them: there is none, or they go on accumulating, or a scaler skipped the update."""
        parameters = [tensor for _, tensor in self._state.parameters]
        if not self._is_scaled():
            attempt.norms, harm = self._checks.gradients(parameters, 1.0)
            self._note(harm)
        elif any(map(is_stuck, self._state.scalers)):
            _, harm = self._checks.gradients(parameters, math.inf)
            self._note(Harm(self._checks.step, "gradient", harm.name if harm else "", "stuck"))


def _surest(*harms: Harm | None) -> Harm | None:
    """The first that is beyond doubt, or else the first."""
    return min(filter(None, harms), key=lambda harm: harm.is_doubtful, default=None)
