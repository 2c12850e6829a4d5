"""What went bad in a step."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from recorder.paths import first_bad_command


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
    kind: str  # nan, inf, large; stuck for a gradient that overflows at every loss scale, refused if a framework saw it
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
            "stuck": "stays non-finite however far the loss scale is lowered",
            "refused": "is not finite, so the framework has left the update out",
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
