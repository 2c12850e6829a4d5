"""What went bad in a step, and how the user is told."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from recorder.options import RESPONSES, Options
from recorder.paths import first_bad_command
from recorder.session import Session

_STEPS_ALWAYS_ANNOUNCED = 10


class Counts(NamedTuple):
    nan: int = 0
    inf: int = 0

    @property
    def kind(self) -> str:
        return "nan" if self.nan else "inf" if self.inf else ""

    def gained_on(self, before: "Counts") -> "Counts":
        return Counts(max(self.nan - before.nan, 0), max(self.inf - before.inf, 0))


@dataclass(frozen=True)
class Harm:
    step: int
    role: str  # loss, gradient, parameter, state or buffer
    name: str
    kind: str  # nan, inf, large, or stuck for a gradient that overflows at every loss scale
    rank: int | None = None
    is_lasting: bool = False  # written where `watch` keeps no copy
    is_doubtful: bool = False  # `watch` saw only the numbers, and their past may excuse them

    def describe(self) -> str:
        subject = {
            "loss": "the loss" if self.name == "loss" else f"the result `{self.name}`",
            "gradient": f"the gradient of `{self.name}`" if self.name else "a gradient",
            "state": f"the optimizer state `{self.name}`",
        }.get(self.role, f"the {self.role} `{self.name}`")
        predicate = {
            "large": "is over the limit given as `above`",
            "stuck": "stays non-finite however far GradScaler lowers its scale",
        }.get(self.kind, f"{'is' if self.role == 'loss' else 'holds'} {self.kind}")
        return f"{subject} {predicate}" + ("" if self.rank is None else f" on rank {self.rank}")


class BadStep(RuntimeError):
    """A step went bad. `step`, `role`, `name`, `kind` and `rank` say how, and `path` is the trace."""

    def __init__(
        self,
        harm: Harm,
        path: Path,
        above: float | None = None,
        remarks: tuple[str, ...] = (),
        shell_path: Path | None = None,
    ) -> None:
        super().__init__(harm, path, above, remarks, shell_path)
        self.step, self.role, self.name, self.kind, self.rank = harm.step, harm.role, harm.name, harm.kind, harm.rank
        self.path = path
        self.command = first_bad_command(shell_path or path)
        is_said = bool(remarks) and remarks[0].startswith(harm.describe())
        self._message = f"step {harm.step} went bad: " + "; ".join(remarks if is_said else (harm.describe(), *remarks))

    def __str__(self) -> str:
        return f"{self._message}\nnext: {self.command}"


def report(session: Session, harm: Harm, remarks: Sequence[str] = ()) -> BadStep:
    if harm.kind == "large":
        session.safely(session.note_limit_passed)
    return BadStep(harm, session.sink.given_path, session.options.above, tuple(remarks), session.sink.shell_path)


def choose_response(options: Options, bad_step: BadStep) -> str:
    """One of RESPONSES. A function given as `on_bad` may return one; anything else is "continue"."""
    if not callable(options.on_bad):
        return options.on_bad
    answer = options.on_bad(bad_step)
    if isinstance(answer, str) and answer not in RESPONSES:
        raise ValueError(f"the `on_bad` function must return None or one of {', '.join(RESPONSES)}, not {answer!r}")
    return answer if isinstance(answer, str) else "continue"


class Announcer:
    """Prints bad steps, ever more rarely, so that a ruined run does not flood its log."""

    def __init__(self, save: Callable[[int], None] = lambda step: None) -> None:
        self._save = save  # puts a step on disk, since the program may not outlive the message
        self._count = 0
        self._last_continued: int | None = None

    def announce(self, bad_step: BadStep, response: str) -> None:
        if response == "continue":
            previous, self._last_continued = self._last_continued, bad_step.step
            if previous == bad_step.step - 1:
                return
        self._count += 1
        if self._count <= _STEPS_ALWAYS_ANNOUNCED or self._count.bit_count() == 1 or response == "pdb":
            outcome = {"skip": "skipping", "continue": "continuing", "pdb": "stopping"}[response]
            tally = f" (bad step number {self._count})" if self._count > _STEPS_ALWAYS_ANNOUNCED else ""
            self._save(bad_step.step)
            say(f"{outcome}{tally}: {bad_step}")

    def announce_meeting(self, step: int, news: str, path: Path) -> None:
        """For harm that `on_bad` does not act on. Each comes once for its line, so none is left out."""
        self._save(step)
        say(f"step {step} went bad: {news}\nnext: {first_bad_command(path)}")


def say(message: str) -> None:
    try:
        print(f"nananalyze: {message}", file=sys.stderr, flush=True)
    except (OSError, ValueError):  # a closed log must not end the run
        return
