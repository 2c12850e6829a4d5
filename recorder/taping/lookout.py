"""Follows the live loop, and checks the tape before each update and the weights after it."""

import math
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.internals.private import Unobserved, never_compiled
from recorder.loop.listener import Backward, Listener, LoadedBatch, Readout
from recorder.loop.loop import Loop
from recorder.loop.scalers import is_stuck
from recorder.loop.steps import Steps
from recorder.monitor.harm import Counts, Harm
from recorder.monitor.holding import parameters_of
from recorder.rules.spikes import Spikes
from recorder.session import Session
from recorder.stacks.variables import variable_name
from recorder.taping.inquest import Inquest
from recorder.taping.packing import tensors_in
from recorder.taping.places import Places
from recorder.taping.reel import Reel
from recorder.taping.replays import Counters, counters_of
from recorder.taping.survey import Scaling, Survey, Update, start_gradients, survey
from recorder.taping.tape import Why
from recorder.taping.taper import Opening, Taper
from recorder.watching import measuring
from recorder.watching.checks import may_state_overflow, non_finite, state_of
from recorder.watching.history import History


class Lookout(Listener):
    """It is the `Judge` of a watched run."""

    readouts = ("__reduce_ex__",)  # the mode sees the others
    is_kept = True

    def __init__(
        self,
        session: Session,
        loop: Loop,
        places: Places,
        inquest: Inquest,
        history: History,
        end_replayed_step: Callable[[], None],
    ) -> None:
        self._session, self._loop, self._inquest, self._history = session, loop, inquest, history
        self._end_replayed_step = end_replayed_step
        self._above = session.options.above or math.inf
        self.steps = Steps(self.finish_step, loop.is_busy)
        self._reel = Reel(session.gate, session.options.tensor_budget, session.modules.meet)
        self.taper = Taper(
            session.gate,
            self._reel,
            places,
            self.steps,
            self.check,
            partial(session.gate.safely, session.meetings.caught),
        )
        self.step = session.options.first_step
        self.harm: Harm | None = None
        self.has_updated = False
        self._loss: float | None = None
        self._norms: dict[str, float] = {}
        self._names: dict[int, str] = {}
        self._spikes: weakref.WeakKeyDictionary[Any, Spikes] = weakref.WeakKeyDictionary()
        self._ruins: weakref.WeakKeyDictionary[Optimizer, dict[str, Counts]] = weakref.WeakKeyDictionary()
        self._loading: list[Opening | None] = []
        self._closures = 0  # in the running call of an optimizer
        self._counters: Counters = []
        self._skips_in_a_row = 0
        self._is_checking = False

    @property
    def is_judging(self) -> bool:
        return not self._session.gate.is_closed

    def look(self) -> None:
        """The checks have done it, where they could wait for a replay."""

    conclude = look

    def check(
        self,
        update: Update | None = None,
        *,
        is_skipped: bool = False,
        is_refused: bool = False,
        error: BaseException | None = None,
    ) -> None:
        if self._is_checking or not self.is_judging:
            return
        self._is_checking, was_in_box, self.taper.is_in_box = True, self.taper.is_in_box, False
        tape = self._reel.cut()
        try:
            with Unobserved():
                if tape.has_backward and tape.gradients is None and update is None:
                    start_gradients(tape, tape.leaves())
                is_scaled = self._loop.scalers.update_will_follow or is_skipped
                drops_gradients = (is_scaled and not update) or is_refused
                found = survey(self.step, tape, update, self._names_of, self._above, is_skipped=drops_gradients)
                if is_refused:
                    found.harm = found.harm or Harm(self.step, "gradient", "", "refused")
                found.error, found.scaling = error, partial(self._scaling, update is None) if is_scaled else None
                self._judge(found)
        except Exception as fault:
            self._session.gate.report_fault(fault)
        finally:
            tape.earlier, self._is_checking, self.taper.is_in_box = None, False, was_in_box

    def check_if_needed(self) -> None:
        """What follows an update waits for the next one, so that a step has no third wait for the device."""
        if self._reel.tape.has_work or not self.has_updated:
            self.check()

    def vitals(self) -> tuple[float | None, dict[str, float]]:
        """The running step's loss and gradient norms."""
        return self._loss, self._norms

    def finish_step(self) -> None:
        self.check_if_needed()
        self._loop.end_step()
        self._session.gate.safely(self._history.add, self.step, *self.vitals())
        self._end_replayed_step()
        self.step += 1
        self.harm, self._loss, self._norms, self.has_updated = None, None, {}, False
        self.steps.begin_step()
        self._loop.begin_step()

    def finish_run(self, error: BaseException | None) -> None:
        if error is None:
            self._session.gate.safely(self.taper.look_for_caught_raise, sys._getframe())
        self.check(error=error)
        if self._skips_in_a_row:
            with Unobserved():
                self._inquest.examine_skips(self.step, self._scaling(True), None)

    def model_is_being_built(self) -> None:
        """The program may have deleted another, whose memory it now needs."""
        if self._reel.has_models and self.taper.is_taping() and not self._reel.tape.awaits_backward:
            self.check()
            self._reel.let_go()
            self._names.clear()

    def note_loss(self, why: Why, loss: torch.Tensor, is_trained: bool) -> None:
        probe = self._reel.probe(why, self.taper.places.at(sys._getframe()), loss)
        probe.is_trained = is_trained

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        with Unobserved():
            self._reel.tape.undo.keep(
                tensors_in(getattr(scaler, "_scale", None))
            )  # a skip lowers it before the tape is checked
        self.taper.note(self._session.loop.scalers.after_scale, (scaler, loss), sys._getframe())

    def loss_released(self, loss: torch.Tensor) -> None:
        self.taper.note(self._session.loop.scalers.before_release, (loss,), sys._getframe())

    def before_graph_replay(self) -> None:
        """Inside a module or a backward pass it is a part of the model, and the checks see what it makes."""
        self._reel.tape.replays_graph = True
        if not self.taper.is_in_box and not self._loop.backward_depth:
            self._session.gate.safely(self._session.gate.caveats.cuda_graph)

    def before_backward(self, backward: Backward) -> None:
        if not backward.is_nested:
            tape = self._reel.tape
            self.steps.did_work = tape.has_work = tape.has_backward = True
            tape.awaits_backward = backward.creates_graph
            self._session.gate.safely(tape.note_trained_places, backward.roots)
            if self.taper.is_in_box and tape.entries:
                tape.entries[-1].runs_backward = True

    def backward_on_another_thread(self) -> None:
        if not self._session.loop.owns_this_thread():  # as it does a replay's
            self._session.gate.safely(self._session.gate.caveats.another_thread)

    def after_backward(self, backward: Backward) -> None:
        """With no optimizer, the gradients may be used and cleared before the step ends."""
        if backward.has_finished and not backward.is_nested and self.steps.counts_module_calls:
            self._session.gate.safely(self._after_loose_backward, backward)

    def optimizer_called(self) -> None:
        self.taper.is_taping()  # resumes after an update that raised
        self.steps.before_update()
        self._closures = 0
        self.taper.pause()

    def before_closure(self, optimizer: Optimizer) -> None:
        self._closures += 1
        if self._closures > 1:  # as LBFGS moves the weights between two
            self._check_weights(optimizer, sys._getframe())
        self.taper.resume()

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        self.taper.pause()
        if optimizer not in self._ruins:
            with Unobserved():
                self._ruins[optimizer] = {name: counts for name, _, counts in non_finite(self._weights(optimizer))}
        if gradient_scale is None:
            self._check_skip()
        else:
            self._skips_in_a_row = 0
            self.check(Update(optimizer, gradient_scale, self._loop.in_framework_update))
        self.has_updated, self._counters = True, counters_of(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._check_weights(optimizer, sys._getframe())
        self.steps.after_update()
        self.taper.resume()

    def after_skip(self, *, is_scaled: bool) -> None:
        if is_scaled:
            self._check_skip()
        else:
            self.check(is_refused=True)
            self.has_updated = True
        self.steps.after_update()

    def before_loading(self, in_workers: bool) -> None:
        """No mode sees how a worker's batch is put together."""
        if self.taper.is_taping():
            self.taper.between_batches()
        self._loading.append(self.taper.hide() if in_workers else None)

    def after_loading(self, batch: LoadedBatch | None, contents: object) -> None:
        if opening := self._loading.pop():
            self.taper.close(opening)
        if batch is not None:
            self._reel.label(tensors_in(contents), batch)

    @never_compiled
    def read_out(self, readout: Readout) -> None:
        if readout.caller.f_globals.get("__name__") != "copy":
            self.taper.note(
                self._session.readouts.note, (readout.how, readout.tensor, readout.name), readout.caller, Why.MET
            )

    def _after_loose_backward(self, backward: Backward) -> None:
        tape = self._reel.tape
        leaves = tape.leaves()
        if backward.accumulates:
            start_gradients(tape, leaves)
        if not backward.creates_graph:
            self.steps.after_backward(leaves)

    def _judge(self, found: Survey) -> None:
        usual = None
        if found.norms and (found.update is not None or self.steps.counts_module_calls):
            trainer = found.update.optimizer if found.update else self
            usual = (self._spikes.get(trainer) or self._spikes.setdefault(trainer, Spikes())).add(found.total_norm)
        if (loss := found.loss) is not None:
            self._loss = loss if self._loss is None or self._closures > 1 else self._loss + loss
        self._norms |= found.norms
        harm = self._inquest.examine(found, usual)
        self.harm = self.harm or harm

    def _scaling(self, is_skipped: bool) -> Scaling:
        return Scaling(min((scaler.get_scale() for scaler in self._loop.scalers.seen), default=1.0), is_skipped)

    def _check_skip(self) -> None:
        self._skips_in_a_row += 1
        self.check(is_skipped=True)
        self.has_updated = True
        with Unobserved():
            if any(map(is_stuck, self._loop.scalers.seen)):
                self.harm = self.harm or Harm(self.step, "gradient", "", "stuck")
                self._inquest.examine_skips(self.step, self._scaling(True), self.harm)

    def _weights(self, optimizer: Optimizer) -> list[tuple[str, torch.Tensor]]:
        return [(self._name_of(parameter), parameter) for parameter in parameters_of(optimizer)]

    def _check_weights(self, optimizer: Optimizer, frame: FrameType) -> None:
        was_in_box, self.taper.is_in_box = self.taper.is_in_box, False
        try:
            with Unobserved():
                if self.is_judging and (harm := self._ruin_by(optimizer)) and self.harm is None:
                    self.harm, place = harm, self.taper.places.at(frame)
                    self._inquest.examine_update(
                        harm, optimizer, place, self._counters if self._closures <= 1 else None
                    )
        except Exception as fault:
            self._session.gate.report_fault(fault)
        finally:
            self.taper.is_in_box = was_in_box

    def _ruin_by(self, optimizer: Optimizer) -> Harm | None:
        parameters = parameters_of(optimizer)
        may_overflow = may_state_overflow(parameters, max(self._norms.values(), default=0.0))
        state = list(state_of(optimizer, self._name_of)) if may_overflow else []
        if math.isfinite(sum(measuring.norms([*parameters, *(tensor for _, tensor in state)]))):
            return None
        known, harm = self._ruins.setdefault(optimizer, {}), None
        for role, named in (("parameter", self._weights(optimizer)), ("state", state)):
            for name, _, counts in non_finite(named):
                if kind := counts.gained_on(known.get(name, Counts())).kind:
                    harm = harm or Harm(self.step, role, name, kind)
                known[name] = counts
        return harm

    def _names_of(self, leaves: list[torch.Tensor]) -> list[str]:
        try:
            return list(map(self._names.__getitem__, map(id, leaves)))
        except KeyError:
            return list(map(self._name_of, leaves))

    def _name_of(self, leaf: torch.Tensor) -> str:
        if id(leaf) not in self._names:
            self._names |= {id(tensor): name for _, name, tensor in self._session.modules.tensors()}
        if id(leaf) not in self._names:
            self._names[id(leaf)] = variable_name(leaf) or f"parameter {len(self._names)}"
        return self._names[id(leaf)]
