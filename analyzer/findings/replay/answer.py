"""What `replay` answers."""

from dataclasses import dataclass, field

from analyzer.findings.replay.recipe import Recipe
from analyzer.reading.model import Op


@dataclass(frozen=True)
class Result:
    """One output of one attempt. The statistics are over the finite elements, as in a trace."""

    dtype: str
    shape: tuple[int, ...]
    nan: int
    pos_inf: int
    neg_inf: int
    min: float
    max: float
    rms: float
    samples: tuple[float, ...]

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.nan, self.pos_inf, self.neg_inf


@dataclass(frozen=True)
class Attempt:
    precision: str  # "recorded", "float32" or "float64"
    outputs: tuple[Result, ...]
    error: str | None = None


@dataclass(frozen=True)
class Replay:
    op: Op
    reproduced: bool | None  # None if it could not be run, or the result says nothing
    reason: str
    cured_by: str | None = None
    attempts: tuple[Attempt, ...] = ()
    remarks: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    recipe: Recipe | None = field(default=None, repr=False, compare=False)  # once it has passed every check
