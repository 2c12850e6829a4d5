"""Records a replay of a tape, and keeps it only if it did what the live step did."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.internals.private import Unobserved
from recorder.internals.tensors import memory_of
from recorder.loop.listener import Listener
from recorder.monitor.harm import Harm
from recorder.monitor.holding import parameters_of
from recorder.session import Session
from recorder.stacks.stand_ins import call_under
from recorder.stacks.variables import program_frames
from recorder.taping.places import Place, Places
from recorder.taping.player import Player
from recorder.taping.shield import Refused, Shield
from recorder.taping.stage import Stage
from recorder.taping.survey import Scaling, Survey
from recorder.taping.tape import Probe, Tape, Why
from recorder.tracefile import files

_ROUNDING = 0.02  # generous, since kernels in 16 bits may add in any order
_COMPARED = (Why.LOSS, Why.ROOT, Why.RESULT)

Counters = list[tuple[dict[Any, Any], dict[Any, Any]]]


def counters_of(optimizer: Optimizer) -> Counters:
    """The Python numbers in its state, by which it may do something only in some steps. Torch's own keep none."""
    tables = (
        []
        if type(optimizer).__module__.startswith("torch.")
        else [vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]
    )
    return [
        (table, {key: item for key, item in table.items() if type(item) in (int, float)})
        for table in tables
        if isinstance(table, dict)
    ]


@dataclass
class Replay:
    harm: Harm | None = None
    news: list[str] = field(default_factory=list)  # of harm that is not to training
    refusal: str | None = None  # why it could not be made
    is_faithful: bool = False  # and so in the trace
    missed: list[Probe] = field(default_factory=list)  # not finite in the live step only
    drifted: tuple[Probe, float] | None = None  # the first finite number that it got otherwise


class Replays(Listener):
    def __init__(self, session: Session, stage: Stage, places: Places) -> None:
        self._places = places
        self._session, self._stage, self._safely = session, stage, session.gate.safely
        self._replay = Replay()
        self._open_step: int | None = None
        self.last_step = -1  # of those in the trace
        self.names: dict[int, tuple[torch.Tensor, str]] = {}  # that the user has given to parameters

    def harm_met(self, news: str) -> None:
        self._replay.news.append(news)

    def record(self, survey: Survey, *, is_on_all_ranks: bool, stays_compiled: bool = False) -> Replay:
        if reason := _why_not(survey, is_on_all_ranks):
            return Replay(refusal=reason)
        scaling = survey.scaling() if survey.scaling else None
        return self._run(partial(self._record_tape, survey, scaling, is_on_all_ranks), stays_compiled)

    def reenact(self, step: int, optimizer: Optimizer, place: Place, counters: Counters) -> Replay:
        """An update cannot be rewound, so it is made once more on the same gradients, with its ruin set to zero."""
        if any(type(parameter).__name__ == "DTensor" for parameter in parameters_of(optimizer)):
            return Replay(refusal="its parameters are sharded")
        return self._run(partial(self._record_update, step, optimizer, place, counters))

    def note_scaling(self, step: int, scaling: Scaling) -> None:
        """Tells the analyzer what became of a skip that is in the trace."""
        self._begin(step)
        self._session.rows.add_scaler_note(scaling.scale, skipped=scaling.is_skipped)
        self._end(step, Replay(is_faithful=True))

    def close_step(self) -> None:
        if self._open_step is not None:
            self._open_step = None
            self._safely(self._session.stepper.end_step)

    def _run(self, work: Callable[[], None], stays_compiled: bool = False) -> Replay:
        replay = self._replay = Replay()
        try:
            self._stage.run(work, stays_compiled=stays_compiled)
        except Refused as refusal:
            replay.refusal = str(refusal)
        except Exception as error:  # as when the device has no memory left for it
            replay.refusal = f"that raised {type(error).__name__}: {files.reason(error)[:200]}"
        return replay

    def _begin(self, step: int) -> None:
        if step != self._open_step:
            self.close_step()
        self._safely(self._session.stepper.begin_replay, step)
        self._session.detector.begin_step()

    def _end(self, step: int, replay: Replay) -> None:
        stepper, is_harm = self._session.stepper, bool(replay.harm or replay.news)
        self._safely(partial(stepper.end_replay, is_faithful=replay.is_faithful, is_harm=is_harm))
        if replay.is_faithful:
            self._open_step = self.last_step = step
        else:
            replay.harm, replay.news = None, []
            if self._open_step is None:
                self._safely(stepper.begin_step, step)

    def _recording(self, step: int, perform: Callable[[], None], judge: Callable[[], bool]) -> None:
        session, replay = self._session, self._replay
        self._begin(step)
        try:
            try:
                session.window.attach()
                for parameter, name in self.names.values():
                    self._safely(session.marks.give_name, parameter, name)
                perform()
                self._safely(session.marks.add_model_tensors)
            finally:
                session.window.detach()
                self._safely(session.detector.conclude)
                self._safely(session.stepper.conclude_meetings)
            replay.harm = session.detector.harm
            replay.is_faithful = judge()
        finally:
            self._end(step, replay)

    def _record_tape(self, survey: Survey, scaling: Scaling | None, is_on_all_ranks: bool) -> None:
        tape = survey.tape
        stored = [
            (table, key, memory_of(live)) for model in tape.models.values() for table, key, live in model.stored()
        ]
        norms: list[float] = []

        def perform() -> None:
            for position in player.play():
                if tape.gradients is not None and position == tape.gradients.position:
                    norms.extend(player.gradient_norms(tape.leaves() if survey.is_on_copies else tape.gradients.leaves))
            for table, key, memory in stored:
                if isinstance(twin := table.get(key), torch.Tensor):
                    player.share_past(twin, memory)
            self._add_ending(survey, scaling, shield, player)

        with self._stage.shield(
            clears_gradients=tape.has_backward, is_on_all_ranks=is_on_all_ranks, is_optional=survey.looks_healthy
        ) as shield:
            player = Player(self._session, shield, tape, stays_compiled=self._stage.stays_compiled)
            player.rewind()
            self._safely(self._note_what_models_made, tape)
            self._safely(self._note_trained_lines)
            self._recording(survey.step, perform, lambda: self._compare(survey, player.numbers, norms))

    def _note_what_models_made(self, tape: Tape) -> None:
        """The rules ask whether a value depends on weights, and the session has not seen how these came about."""
        for tensor in tape.outside.values():
            if id(memory_of(tensor)) in tape.from_models:
                storage = self._session.values.storage_of(tensor)
                storage.model_pass = storage.model_pass or 1

    def _note_trained_lines(self) -> None:
        def here() -> int:
            return self._session.sources.stack_id_of(program_frames())

        self._session.trained.add_lines(call_under(place.stand_ins, None, here) for place in self._places.trained())

    def _add_ending(self, survey: Survey, scaling: Scaling | None, shield: Shield, player: Player) -> None:
        session = self._session
        if survey.update is not None and not (player.reached_update or survey.is_on_copies):
            shield.keep(survey.update.optimizer)
            session.loop.before_update(survey.update.optimizer, survey.update.gradient_scale)
        if scaling is not None:
            session.rows.add_scaler_note(scaling.scale, skipped=scaling.is_skipped)
        if survey.error is not None:
            self._safely(session.meetings.raised, survey.error)

    def _compare(self, survey: Survey, numbers: dict[Probe, float], norms: list[float]) -> bool:
        """Among ranks, a gradient or a reduced number may have gone bad on another."""
        replay, is_alone = self._replay, self._session.sink.rank.world_size == 1
        is_faithful, shared_after = True, math.inf if is_alone else survey.tape.end_of_backward()
        for probe in survey.tape.probes:
            again = numbers.get(probe, 0.0)
            is_compared = probe.why in _COMPARED and not (probe.why is Why.RESULT and probe.position > shared_after)
            is_faithful = is_faithful and (probe in numbers or probe.why is not Why.LOSS)
            if math.isfinite(probe.number) and math.isfinite(again):
                is_close = math.isclose(probe.number, again, rel_tol=_ROUNDING, abs_tol=1e-4)
                if not is_close and is_compared:
                    replay.drifted = replay.drifted or (probe, again)
            elif math.isfinite(again):
                replay.missed.append(probe)
                is_faithful = is_faithful and not is_compared
            elif math.isfinite(probe.number):
                is_faithful = False
        is_partial = survey.is_on_copies and survey.are_gradients_finite  # they may be those of one group
        if (
            survey.tape.gradients is not None
            and not is_partial
            and math.isfinite(sum(norms)) != survey.are_gradients_finite
        ):
            is_faithful = is_faithful and not (is_alone or survey.are_gradients_finite)
        return is_faithful and (survey.harm is None or replay.harm is not None or not is_alone)

    def _record_update(self, step: int, optimizer: Optimizer, place: Place, counters: Counters) -> None:
        loop, update = self._session.loop, type(optimizer).step

        def perform() -> None:
            loop.before_update(optimizer, 1.0)
            call_under(place.stand_ins, None, partial(getattr(update, "__wrapped__", update), optimizer))
            loop.after_update(optimizer)

        with self._stage.shield(clears_gradients=False) as shield:
            shield.keep(optimizer)
            for table, numbers in counters:
                table.update(numbers)
            with Unobserved():
                for parameter in parameters_of(optimizer):
                    for tensor in (parameter, *optimizer.state.get(parameter, {}).values()):
                        if (
                            isinstance(tensor, torch.Tensor)
                            and tensor.is_floating_point()
                            and not tensor.isfinite().all()
                        ):
                            shield.keep_elements(tensor)
                            tensor.nan_to_num_(0, 0, 0)
            self._recording(step, perform, lambda: self._replay.harm is not None)


def _why_not(survey: Survey, is_on_all_ranks: bool) -> str | None:
    tape = survey.tape
    if refusal := next(filter(None, (model.refusal for model in tape.models.values())), None):
        return refusal
    if tape.replays_graph:
        return "it replays a CUDA graph, whose writes could not be put back"
    if survey.is_on_copies and not tape.has_backward:
        return "the framework had already updated another group of parameters"
    if tape.talks_to_ranks and not is_on_all_ranks:
        return "its model talks to other ranks, so one rank cannot run it alone"
    if (
        tape.has_backward
        and tape.awaits_backward
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        return "a forward pass was waiting for its backward pass, which the other ranks take part in"
    return None
