"""Decides which tapes are replayed, and says in the trace what is known of a step that no replay shows."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from recorder.loop.listener import LoadedBatch, plain_indices
from recorder.monitor.harm import Harm
from recorder.monitor.monitor import Monitor
from recorder.monitor.votes import Votes
from recorder.session import Session
from recorder.sink import MAX_BAD_STEPS
from recorder.taping.bisection import Bisection, Blamed, last_batch
from recorder.taping.pasts import Pasts
from recorder.taping.places import Place
from recorder.taping.replays import Counters, Replay, Replays
from recorder.taping.shield import Refused
from recorder.taping.stage import Stage
from recorder.taping.survey import Scaling, Survey
from recorder.taping.tape import Probe, Why
from recorder.tracefile.messages import RecorderWarning
from recorder.watching import explanations
from recorder.watching.checks import NOT_OVER_NUMBERS, kind_of
from recorder.watching.explanations import Unreproduced
from recorder.watching.history import History

_MAX_CLUES = 64
_MAX_SPIKES_REPLAYED = 8
_MAX_SPIKES_NOTED = 1000
_SUBJECTS = {
    Why.LOSS: "the loss",
    Why.ROOT: "the root of a backward pass",
    Why.MET: "a value that the program read",
    Why.RESULT: "the result of the call",
    Why.STORED: "a tensor that was written",
    Why.LOST: "a tensor that `tensor_budget` had no room to copy and that was written",
    Why.SURVIVOR: "a tensor that was made",
}


class Inquest:
    def __init__(self, session: Session, monitor: Monitor, stage: Stage, replays: Replays, history: History) -> None:
        self._session, self._monitor, self._stage, self._replays = session, monitor, stage, replays
        self._history, self._caveats = history, session.gate.caveats
        sink, patience = session.sink, session.options.rank_timeout / 4  # those that wait for a vote must outlast it
        self._meeting = Votes(sink, patience, "replay")
        self._pasts = Pasts(session.values)
        self._clues: set[tuple[object, ...]] = set()
        self._clue_replays = self._examined = self._spikes = 0
        self._is_ruined = False  # the run has trained on harm, and no check since was healthy
        self._has_met_harm = False
        self._wants_baseline: object = None  # the optimizer whose next ordinary step a spike is compared with
        self._first_skip: Survey | None = None  # of those in a row; no weight has changed since
        self._has_recorded_skip = False

    def examine(self, survey: Survey, usual_norm: float | None = None) -> Harm | None:
        """Returns the harm to training. `usual_norm` is given for a spike."""
        clues = survey.clues()
        is_suspect = not survey.are_gradients_finite
        if survey.harm is None and not is_suspect and not clues:
            self._is_ruined = False
        if survey.update is not None:
            self._end_skips(survey)
        if self._is_ruined:
            return survey.harm
        if survey.harm is not None or is_suspect:
            return self._examine_harm(survey)
        is_ending = survey.error is not None and not isinstance(survey.error, (*NOT_OVER_NUMBERS, KeyboardInterrupt))
        if usual_norm is not None:
            self._examine_spike(survey, usual_norm)
        elif clues - self._clues or (clues and is_ending):
            return self._follow_clues(survey, clues)
        elif self._wants_baseline is _trainer_of(survey) and survey.norms:
            self._wants_baseline = None
            self._record(survey)
        elif survey.is_skipped:
            self._first_skip = self._first_skip or survey
        if clues and not survey.was_replayed:
            self._note_repeats(survey)
        return None

    def examine_update(self, harm: Harm, optimizer: Optimizer, place: Place, counters: Counters | None) -> None:
        """`counters` is None for an update that cannot be made again without its closure."""
        was_ruined, self._is_ruined = self._is_ruined, True
        if was_ruined or not self._count_in():
            return
        if counters is not None and self._replays.reenact(harm.step, optimizer, place, counters).is_faithful:
            message = (
                f"an update cannot be rewound, so that of step {harm.step} was re-enacted on the same gradients, with"
                " the ruined elements set to 0: the numbers shown are not the run's own"
            )
            self._write("reenacted", {"step": harm.step, "message": message})
        else:
            reason = f"{harm.describe()} after the update at {place.line}, which cannot be rewound"
            self._note_unreproduced(harm, Unreproduced("update", f"{reason}; {_how_to_record(harm.step)}"))

    def examine_skips(self, step: int, scaling: Scaling, harm: Harm | None) -> None:
        """Call when a scaler is stuck, or has skipped every update up to the end."""
        first, self._first_skip = self._first_skip, None
        refusal = None
        if first is not None and first.step >= self._replays.last_step and not self._has_recorded_skip:
            refusal = self._record(first).refusal
        if self._has_recorded_skip:
            self._replays.note_scaling(step, scaling)
        elif harm is not None and not self._is_ruined:
            self._note_unreproduced(harm, explanations.stuck(harm))
        elif first is not None and refusal is not None and not self._is_ruined:
            skips = f"the gradient scaler skipped step {first.step} and every later one"
            self._caveats.gap(f"{skips}, and it could not be replayed: {refusal}; {_how_to_record(first.step)}")
        self._is_ruined = self._is_ruined or harm is not None

    def _end_skips(self, survey: Survey) -> None:
        self._first_skip = None
        if self._has_recorded_skip and survey.scaling is not None:
            self._has_recorded_skip = False
            self._replays.note_scaling(survey.step, survey.scaling())

    def _count_in(self) -> bool:
        self._examined += 1
        if self._examined <= MAX_BAD_STEPS:
            self._session.gate.safely(self._history.settle)
        return self._examined <= MAX_BAD_STEPS

    def _is_lost(self, survey: Survey) -> bool:
        """Whether the harm ends the training anyway. Only then may a replay run collectives or compiled kernels."""
        return survey.harm is not None and self._monitor.options.on_bad in ("continue", "raise")

    def _all_ranks_come(self, survey: Survey) -> bool:
        """To replay a model with collectives."""
        is_wanted = self._is_lost(survey) and survey.update is not None and survey.tape.talks_to_ranks
        if not is_wanted or self._meeting.is_alone:
            return False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RecorderWarning)  # a rank whose shard is healthy does not come
            is_unwilling = self._meeting.any(survey.tape.awaits_backward or survey.tape.is_continuation)
        return self._meeting.in_step_with_all and not is_unwilling

    def _record(self, survey: Survey, *, is_on_all_ranks: bool = False) -> Replay:
        replay = self._replays.record(survey, is_on_all_ranks=is_on_all_ranks)
        went_otherwise = not (replay.is_faithful or replay.refusal or is_on_all_ranks)
        if went_otherwise and self._is_lost(survey) and explanations.has_compiled_code():
            again = self._replays.record(survey, is_on_all_ranks=False, stays_compiled=True)
            replay = again if again.is_faithful else replay
        self._has_recorded_skip |= replay.is_faithful and survey.is_skipped
        survey.was_replayed = replay.is_faithful
        if replay.is_faithful:
            self._session.gate.safely(self._pasts.learn, survey)
        if replay.harm or replay.news:
            self._note_drift(survey, replay)
        for news in replay.news:
            self._monitor.tell_of_meeting(survey.step, news)
        return replay

    def _examine_harm(self, survey: Survey) -> Harm | None:
        self._clues |= survey.clues()
        if not self._count_in():
            return survey.harm
        replay = self._record(survey, is_on_all_ranks=self._all_ranks_come(survey))
        is_unexplained = survey.harm is not None and replay.harm is None
        harm = survey.harm or (replay.harm if replay.is_faithful else _harm_in_loose_gradients(survey))
        self._is_ruined = harm is not None and (self._monitor.options.on_bad == "continue" or harm.role == "parameter")
        if harm is not None and (is_unexplained or not replay.is_faithful):
            self._note_unreproduced(harm, _why_unreproduced(survey, replay, harm))
            if batch := _batch_of_first_sign(survey):
                self._note_blame(survey.step, Blamed(batch, []))
        elif harm is not None:
            above = self._monitor.options.above or math.inf
            is_bad = lambda probe, number: probe.why is Why.LOSS and not abs(number) <= min(above, 1e300)  # noqa: E731
            self._blame_sample(survey, is_bad, min(above, 1e300))
        return harm

    def _follow_clues(self, survey: Survey, clues: set[tuple[object, ...]]) -> Harm | None:
        self._clues |= clues
        self._clue_replays += 1
        is_spent = self._clue_replays > _MAX_CLUES and survey.error is None
        replay = Replay(refusal=f"{_MAX_CLUES} others had been") if is_spent else self._record(survey)
        if replay.harm or replay.news:
            met = {probe for probe in survey.non_finite() if probe.why is Why.MET and math.isnan(probe.number)}
            self._blame_sample(survey, lambda probe, number: probe in met and not math.isfinite(number), math.inf)
            self._is_ruined = replay.harm is not None and replay.harm.role == "parameter"
        for probe in replay.missed if replay.is_faithful else survey.non_finite():
            self._note_unexplained(survey, probe, replay)
        if survey.error is not None and not replay.is_faithful and not survey.non_finite():
            reason = replay.refusal or "the replay went otherwise"
            self._caveats.gap(f"step {survey.step} raised, and could not be replayed to see why: {reason}")
        return replay.harm

    def _examine_spike(self, survey: Survey, usual: float) -> None:
        self._spikes += 1
        facts: dict[str, Any] = {"step": survey.step, "norm": survey.total_norm, "usual": usual}
        if self._spikes <= _MAX_SPIKES_REPLAYED and self._record(survey).is_faithful:
            self._wants_baseline = _trainer_of(survey)
            scale = survey.scaling().scale if survey.scaling else 1.0
            limit = math.sqrt(usual * survey.total_norm) * scale
            facts |= _facts_of(self._bisect(survey, lambda probe, number: False, limit))
        if self._spikes <= _MAX_SPIKES_NOTED:
            self._write("spike", facts)

    def _blame_sample(self, survey: Survey, is_bad: Callable[[Probe, float], bool], limit: float) -> None:
        """Only for the first harm, which is the one that `first-bad` answers for."""
        had_met_harm, self._has_met_harm = self._has_met_harm, True
        if not had_met_harm:
            self._note_blame(survey.step, self._bisect(survey, is_bad, math.inf if survey.scaling else limit))

    def _bisect(self, survey: Survey, is_bad: Callable[[Probe, float], bool], limit: float) -> Blamed | None:
        if survey.tape.talks_to_ranks:
            batch = _batch_of_first_sign(survey)
            return None if batch is None else Blamed(batch, [])
        if any(entry.batches for entry in survey.tape.entries):
            with suppress(Refused, Exception):  # a batch with other rows may not suit the program
                return self._stage.run(Bisection(self._session, self._stage, survey.tape, is_bad, limit).blame)
        return None

    def _note_blame(self, step: int, blamed: Blamed | None) -> None:
        if blamed is not None:
            self._write("samples", {"step": step, **_facts_of(blamed)})

    def _note_drift(self, survey: Survey, replay: Replay) -> None:
        if replay.drifted is not None:
            probe, again = replay.drifted
            message = (
                f"the replay of step {survey.step} went bad as the live step did, but not with the same numbers:"
                f" {_describe(probe)} measured {probe.number:.6g} live and {again:.6g} in the replay"
            )
            if explanations.has_compiled_code():
                self._write(
                    "reenacted", {"step": survey.step, "message": f"{message}, which ran compiled code eagerly"}
                )
            else:
                self._caveats.gap(f"{message}; {_how_to_record(survey.step)}")

    def _note_unexplained(self, survey: Survey, probe: Probe, replay: Replay) -> None:
        """A nan that the program has seen or stored may be harm. Anything else is far more often a mask or scratch."""
        if probe.why is Why.RESULT:
            return
        reason = f"it was not replayed: {replay.refusal}" if replay.refusal else "a replay of the step did not show it"
        is_serious = math.isnan(probe.number) and probe.why is not Why.SURVIVOR
        is_from_others = replay.is_faithful and not self._meeting.is_alone
        if is_from_others and survey.is_skipped and probe.position > survey.tape.end_of_backward():
            reason, is_serious = f"{reason}, so it seems to be another rank's overflow, which the scaler skipped", False
        message = f"in step {survey.step} {_describe(probe)} held {kind_of(probe.number)}, and {reason}"
        (self._caveats.gap if is_serious else self._caveats.unseen)(f"{message}; {_how_to_record(survey.step)}")

    def _note_repeats(self, survey: Survey) -> None:
        self._session.gate.safely(self._pasts.pass_on, survey)
        for probe in survey.non_finite():
            if probe.why is Why.MET and math.isnan(probe.number):
                self._caveats.unseen(f"{_describe(probe)} held nan in several steps, and only the first was replayed")

    def _note_unreproduced(self, harm: Harm, unreproduced: Unreproduced) -> None:
        self._write("unreproduced", unreproduced.facts(harm))

    def _write(self, kind: str, facts: dict[str, Any]) -> None:
        self._session.gate.safely(self._session.sink.write_note, kind, facts)


def _trainer_of(survey: Survey) -> object:
    return survey.update.optimizer if survey.update else Survey


def _batch_of_first_sign(survey: Survey) -> LoadedBatch | None:
    return last_batch(
        survey.tape, min((each.position for each in survey.non_finite()), default=len(survey.tape.entries))
    )


def _describe(probe: Probe) -> str:
    return (
        f"`{probe.where}` of a module"
        if isinstance(probe.where, str)
        else f"{_SUBJECTS[probe.why]} at {probe.where.line}"
    )


def _how_to_record(step: int) -> str:
    return (
        f"to record it in full, run again with `--window {step}:{step + 1}` in place of `--watch`, or `--keep-last 3`"
    )


def _harm_in_loose_gradients(survey: Survey) -> Harm | None:
    bad = ((name, kind_of(norm)) for name, norm in survey.norms.items() if not math.isfinite(norm))
    return next((Harm(survey.step, "gradient", name, kind) for name, kind in bad), None)


def _why_unreproduced(survey: Survey, replay: Replay, harm: Harm) -> Unreproduced:
    if replay.refusal is not None:
        cause, reason = "not-replayed", f"the step could not be replayed: {replay.refusal}"
    elif replay.is_faithful:
        cause, reason = "other-rank", "this rank's own part of the step is healthy, so it came from another rank"
    elif survey.tape.is_continuation:
        cause, reason = "too-long", "the step is longer than a tape, and a replay of its last part went otherwise"
    elif explanations.has_compiled_code():
        cause, reason = (
            "compiled-only",
            "a replay went otherwise; it ran compiled code eagerly, which rounds differently",
        )
    else:
        cause = "nondeterministic"
        reason = "a replay went otherwise: suspect Python state outside the modules, a kernel, or the hardware"
    seen = [f"the checks first saw {kind_of(probe.number)} in {_describe(probe)}" for probe in survey.non_finite()[:1]]
    return Unreproduced(cause, "; ".join((f"{harm.describe()}, but {reason}", *seen, _how_to_record(survey.step))))


def _facts_of(blamed: Blamed | None) -> dict[str, Any]:
    return {} if blamed is None else {**blamed.batch.facts(), "samples": plain_indices(blamed.samples)}
