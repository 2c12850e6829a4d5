"""Decides from a recorded step's marks whether it went bad."""

from recorder.capture.marks import Suspect
from recorder.capture.session import Session
from recorder.guarding import rules
from recorder.guarding.harm import Harm
from recorder.guarding.rules import Counts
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
        self.harm: Harm | None = None

    def before_update(self, gradient_scale: float | None) -> None:
        """`gradient_scale` is None for an update that a scaler has told a fused optimizer to skip."""
        self._updated = self._updated or gradient_scale is not None
        self.look(gradient_scale)

    def look(self, gradient_scale: float | None = 1.0) -> None:
        suspects = self._session.marks.suspects
        for suspect in suspects[self._judged :]:
            harm = self._harm_of(suspect, gradient_scale)
            self.harm = self.harm or harm
        self._judged = len(suspects)

    def conclude(self) -> None:
        self.look()
        session, loose = self._session, self._loose_gradient
        if self.harm is None and loose is not None and not self._updated:
            if not session.scalers.scaled_this_step:
                self.harm = loose
            elif loose.kind != "large" and rules.is_stuck(session.scalers.seen):
                self.harm = Harm(loose.step, loose.role, loose.name, "stuck")

    def forget_recovered(self) -> None:
        """Call when the step has ended."""
        text_of = self._session.strings.text_of
        still = {(suspect.role, text_of(suspect.name)) for suspect in self._session.marks.suspects}
        self._known = {key: counts for key, counts in self._known.items() if key in still or key[0] is Role.STATE}

    def _harm_of(self, suspect: Suspect, gradient_scale: float | None) -> Harm | None:
        session, role, counts = self._session, suspect.role, Counts(suspect.nan, suspect.inf)
        name, step = session.strings.text_of(suspect.name), session.rows.step
        if role in (Role.ROOT, Role.RESULT):
            kind = self._loss_kind(suspect, name, counts)
            return Harm(step, "loss", name, kind) if kind else None
        if role is Role.GRADIENT:
            if not suspect.flags & MarkFlag.BEFORE_UPDATE or gradient_scale is None:
                self._loose_gradient = self._loose_gradient or Harm(step, "gradient", name, counts.kind or "large")
                return None
            kind = counts.kind or self._large(suspect.peak / gradient_scale)
            return Harm(step, "gradient", name, kind) if kind else None
        before, self._known[role, name] = self._known.get((role, name), Counts()), counts
        if suspect.is_outside or (suspect.flags & MarkFlag.BEFORE_UPDATE and not counts.nan):
            return None
        kind = rules.stored_kind(name, before, counts, by_optimizer=bool(suspect.flags & MarkFlag.AFTER_UPDATE))
        return Harm(step, role.name.lower(), name, kind) if kind else None

    def _loss_kind(self, suspect: Suspect, name: str, counts: Counts) -> str:
        session = self._session
        if suspect.role is Role.ROOT and (suspect.flags & MarkFlag.NESTED or session.scalers.scaled_this_step):
            return ""
        kind = rules.result_kind(name, suspect.numel, counts, ran_backward=session.marks.has_root)
        return kind or (self._large(suspect.peak) if name == "loss" and suspect.numel == 1 else "")

    def _large(self, peak: float) -> str:
        above = self._session.options.above
        return "large" if above is not None and peak > above else ""
