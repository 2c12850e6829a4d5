"""Decides from a recorded step's marks whether it did harm to training."""

from recorder.capture.steps.marks import Suspect
from recorder.capture.trails.meetings import Met
from recorder.monitor.harm import Counts, Harm
from recorder.rules import harm as rules
from recorder.rules.standing import Origin
from recorder.rules.wording import how_met, what_it_reached
from recorder.session import Session
from recorder.tracefile.schema import MarkFlag, Role


class Judge:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[tuple[Role, str], Counts] = {}  # the parameters, buffers and state that are not finite
        self.begin_step()

    def begin_step(self) -> None:
        self._judged = 0
        self._updated = False
        self._loose_gradient: Harm | None = None  # the program may still repair it before the update
        self._other_result: Harm | None = None  # one of several, which is a loss only if reading it is harm
        self._harms_met = self._session.meetings.harm_count
        self.harm: Harm | None = None

    def before_update(self, gradient_scale: float | None) -> None:
        """`gradient_scale` is None for an update that a scaler has told a fused optimizer to skip."""
        self._updated = self._updated or gradient_scale is not None
        self.look(gradient_scale)

    def look(self, gradient_scale: float | None = 1.0) -> None:
        suspects = self._session.marks.suspects
        for suspect in suspects[self._judged :]:
            if harm := self._harm_of(suspect, gradient_scale):
                self._find(harm, [suspect])
        self._judged = len(suspects)

    def conclude(self) -> None:
        self.look()
        session, loose = self._session, self._loose_gradient
        session.meetings.conclude()
        if self._other_result is not None and session.meetings.harm_count > self._harms_met:
            self._find(self._other_result, [])
        if self.harm is None and loose is not None and not self._updated:
            gradients = [suspect for suspect in session.marks.suspects if suspect.role is Role.GRADIENT]
            if not session.scalers.scaled_this_step:
                self._find(loose, gradients)
            elif loose.kind != "large" and any(
                rules.scaler_is_stuck(each.get_scale()) for each in session.scalers.seen
            ):
                self._find(Harm(loose.step, loose.role, loose.name, "stuck"), gradients)

    def news_in(self, met: Met) -> str | None:
        """The harm in words, unless it is only what became of one that is known."""
        self.look()
        untold = [birth for birth, _ in met.strands if not birth.was_told]
        if not untold or met.role is None:
            return None
        for birth in untold:
            birth.was_told = True
        sighting = met.sighting
        kind = "nan" if any(standing.is_nan for _, standing in met.strands) else "inf"
        place = self._session.sources.place_of(sighting.stack)
        target = what_it_reached(met.role, sighting.how)
        return f"{kind} reached {target}: {how_met(sighting.how, sighting.name, place)}"

    def forget_recovered(self) -> None:
        """Call when the step has ended."""
        text_of = self._session.strings.text_of
        still = {(suspect.role, text_of(suspect.name)) for suspect in self._session.marks.suspects}
        self._known = {key: counts for key, counts in self._known.items() if key in still or key[0] is Role.STATE}

    def _find(self, harm: Harm, suspects: list[Suspect]) -> None:
        self.harm = self.harm or harm
        for birth, _ in (strand for suspect in suspects for strand in suspect.unwanted):
            birth.was_told = True

    def _harm_of(self, suspect: Suspect, gradient_scale: float | None) -> Harm | None:
        session, role, counts = self._session, suspect.role, Counts(suspect.nan, suspect.inf)
        name, step = session.strings.text_of(suspect.name), session.rows.step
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
        session = self._session
        if suspect.role is Role.ROOT and (suspect.flags & MarkFlag.NESTED or session.scalers.scaled_this_step):
            return ""
        if not rules.result_may_be_loss(name, ran_backward=session.marks.has_root):
            return ""
        if suspect.strands and all(standing.origin is Origin.SCALED for _, standing in suspect.strands):
            return ""  # such as the norm of gradients that a scaler skips
        kind = _unwanted(suspect, counts).kind
        return kind or (self._large(suspect.peak) if name == rules.LOSS and suspect.numel == 1 else "")

    def _large(self, peak: float) -> str:
        above = self._session.options.above
        return "large" if above is not None and peak > above else ""


def _unwanted(suspect: Suspect, counts: Counts) -> Counts:
    if not suspect.strands:  # a Python number
        return counts
    kinds = {standing.is_nan for _, standing in suspect.unwanted}
    return Counts(counts.nan * (True in kinds), counts.inf * (False in kinds))
