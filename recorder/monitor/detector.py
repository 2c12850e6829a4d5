"""Decides from a recorded step's marks whether it did harm to training."""

from dataclasses import dataclass

from torch.optim import Optimizer

from recorder.capture.gate import Gate
from recorder.capture.ledger.rows import Rows
from recorder.capture.steps.marks import Marks, Suspect
from recorder.capture.trails.meetings import Meetings, Met
from recorder.loop.listener import Listener
from recorder.loop.loop import Loop
from recorder.loop.scalers import is_stuck
from recorder.monitor.harm import Counts, Harm
from recorder.options import Options
from recorder.rules import harm as rules
from recorder.rules.standing import Origin
from recorder.rules.wording import how_met, what_it_reached
from recorder.stacks.sources import Sources
from recorder.tracefile.schema import MarkFlag, Role


@dataclass(eq=False)
class HarmDetector(Listener):
    _options: Options
    _gate: Gate
    _loop: Loop
    _rows: Rows
    _sources: Sources
    _marks: Marks
    _meetings: Meetings

    def __post_init__(self) -> None:
        self._scalers = self._loop.scalers
        self._known: dict[tuple[Role, str], Counts] = {}  # the parameters, buffers and state that are not finite
        self.begin_step()

    def begin_step(self) -> None:
        self._judged = 0
        self._updated = False
        self._loose_gradient: Harm | None = None  # the program may still repair it before the update
        self._other_result: Harm | None = None  # one of several, which is a loss only if reading it is harm
        self._harms_met = self._meetings.harm_count
        self.harm: Harm | None = None

    @property
    def step(self) -> int:
        return self._rows.step

    @property
    def is_kept(self) -> bool:
        return self._rows.is_kept

    @property
    def is_judging(self) -> bool:
        return self._gate.is_recording and self._rows.is_kept

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        if self.is_judging:
            self._updated = self._updated or gradient_scale is not None
            self._gate.safely(self.look, gradient_scale)

    def end_step(self) -> bool:
        self.conclude()
        still = {(suspect.role, self._rows.strings.text_of(suspect.name)) for suspect in self._marks.suspects}
        self._known = {key: counts for key, counts in self._known.items() if key in still or key[0] is Role.STATE}
        return self.harm is not None

    def forget(self) -> None:
        """For when the next recorded step may start from an earlier state."""
        self._known = {}

    def look(self, gradient_scale: float | None = 1.0) -> None:
        suspects = self._marks.suspects
        for suspect in suspects[self._judged :]:
            if harm := self._harm_of(suspect, gradient_scale):
                self._find(harm, [suspect])
        self._judged = len(suspects)

    def conclude(self) -> None:
        self.look()
        loose = self._loose_gradient
        self._meetings.conclude()
        if self._other_result is not None and self._meetings.harm_count > self._harms_met:
            self._find(self._other_result, [])
        if self.harm is None and loose is not None and not self._updated:
            gradients = [suspect for suspect in self._marks.suspects if suspect.role is Role.GRADIENT]
            if not self._scalers.scaled_this_step:
                self._find(loose, gradients)
            elif loose.kind != "large" and any(map(is_stuck, self._scalers.seen)):
                self._find(Harm(loose.step, loose.role, loose.name, "stuck"), gradients)

    def hear(self, met: Met) -> None:
        """Passes the harm on in words, unless it is only what became of one that is known."""
        if met.role is None:
            return
        self.look()
        untold = [birth for birth, _ in met.strands if not birth.was_told]
        if not untold:
            return
        for birth in untold:
            birth.was_told = True
        sighting = met.sighting
        kind = "nan" if any(standing.is_nan for _, standing in met.strands) else "inf"
        place = self._sources.place_of(sighting.stack)
        target = what_it_reached(met.role, sighting.how)
        self._loop.harm_met(f"{kind} reached {target}: {how_met(sighting.how, sighting.name, place)}")

    def _find(self, harm: Harm, suspects: list[Suspect]) -> None:
        self.harm = self.harm or harm
        for birth, _ in (strand for suspect in suspects for strand in suspect.unwanted):
            birth.was_told = True

    def _harm_of(self, suspect: Suspect, gradient_scale: float | None) -> Harm | None:
        role, counts = suspect.role, Counts(suspect.nan, suspect.inf)
        name, step = self._rows.strings.text_of(suspect.name), self._rows.step
        if role in (Role.ROOT, Role.RESULT):
            kind = self._loss_kind(suspect, name, counts)
            if kind and name != rules.LOSS:
                self._other_result = self._other_result or Harm(step, "loss", name, kind)
            return Harm(step, "loss", name, kind) if kind and name == rules.LOSS else None
        if role is Role.GRADIENT:
            if not suspect.flags & MarkFlag.BEFORE_UPDATE or gradient_scale is None:
                self._loose_gradient = self._loose_gradient or Harm(step, "gradient", name, counts.kind or "large")
                return None
            kind = counts.kind or self._large(suspect.peak / gradient_scale)
            return Harm(step, "gradient", name, kind) if kind else None
        before, self._known[role, name] = self._known.get((role, name), Counts()), counts
        kind = _unwanted(suspect, counts.gained_on(before)).kind
        # One that was there from the start is left to `first-bad` until it reaches the loss.
        was_there = suspect.is_outside and all(standing.origin is Origin.LOADED for _, standing in suspect.unwanted)
        return Harm(step, role.name.lower(), name, kind) if kind and not was_there else None

    def _loss_kind(self, suspect: Suspect, name: str, counts: Counts) -> str:
        if suspect.role is Role.ROOT and (suspect.flags & MarkFlag.NESTED or self._scalers.scaled_this_step):
            return ""
        if not rules.result_may_be_loss(name, ran_backward=self._marks.has_root):
            return ""
        if {standing.origin for _, standing in suspect.strands} - {Origin.UNWRITTEN} == {Origin.SCALED}:
            return ""  # such as the norm of gradients that a scaler skips, which may have been padded
        kind = _unwanted(suspect, counts).kind
        return kind or (self._large(suspect.peak) if name == rules.LOSS and suspect.numel == 1 else "")

    def _large(self, peak: float) -> str:
        above = self._options.above
        return "large" if above is not None and peak > above else ""


def _unwanted(suspect: Suspect, counts: Counts) -> Counts:
    if not suspect.strands:  # a Python number
        return counts
    kinds = {standing.is_nan for _, standing in suspect.unwanted}
    return Counts(counts.nan * (True in kinds), counts.inf * (False in kinds))
