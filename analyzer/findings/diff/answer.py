"""What `diff` answers. A distance is the rms of `a - b` over the larger of the two rms values."""

from dataclasses import dataclass
from typing import Any, Literal

from analyzer.reading.model import Op, PhaseName, Value

Verdict = Literal["same", "close", "different", "inconclusive"]
Reason = Literal["input", "argument", "rng", "structure", "kernel", "rounding", "precision"]


@dataclass(frozen=True)
class Change:
    """An argument or a fact of the set-up, as each run has it."""

    name: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Elements:
    """Two saved tensors compared element by element, with the element that differs most."""

    differing: int
    total: int
    index: tuple[int, ...]
    a: float
    b: float


@dataclass(frozen=True)
class Contrast:
    """Two values that should agree. `distance` is inf if their shapes or counts of inf and nan differ."""

    label: str
    a: Value | None
    b: Value | None
    distance: float | None
    allowed: float | None = None
    elements: Elements | None = None


@dataclass(frozen=True)
class Parting:
    """Where two runs part. `a` or `b` is None if only one run has the op, and both are if no op can be blamed."""

    step: int  # as the first run counts
    phase: PhaseName
    reason: Reason
    a: Op | None
    b: Op | None
    explanation: str
    arguments: tuple[Change, ...] = ()
    values: Contrast | None = None
    evidence: tuple[str, ...] = ()
    rank: int = 0
    rewritten: tuple[tuple[Op, ...], tuple[Op, ...]] = (), ()  # in each run, the ops that may hold the fault instead
    remedy: str | None = None  # where the usual one for the reason does not apply


@dataclass(frozen=True)
class ModuleDistance:
    """The distance at the last op of a stretch that one module ran."""

    step: int
    phase: PhaseName
    module: str | None
    distance: float


@dataclass(frozen=True)
class StepDistance:
    """Each distance is over all the values in that role together, and None if the step has none."""

    step: int
    loss: float | None
    gradients: float | None
    parameters: float | None


@dataclass(frozen=True)
class SourceChange:
    """A stretch of the user's source that differs; the numbers are those of its first line."""

    file_a: str
    file_b: str
    line_a: int
    line_b: int
    removed: tuple[str, ...]
    added: tuple[str, ...]
    cell_a: int | None = None  # of a notebook
    cell_b: int | None = None


@dataclass(frozen=True)
class Diff:
    verdict: Verdict
    first: Parting | None  # the first difference that rounding does not explain
    ops: int  # how many were examined, in both runs together
    gaps: tuple[str, ...]
    first_bitwise: Parting | None = None  # an earlier difference that rounding does explain
    steps: int = 0  # how many pairs of steps were examined
    paired: int = 0  # pairs of computing ops; views, copies and casts are looked through
    unpaired: tuple[int, int] = (0, 0)
    by_module: tuple[ModuleDistance, ...] = ()
    by_step: tuple[StepDistance, ...] = ()
    setup: tuple[Change, ...] = ()
    source: tuple[SourceChange, ...] = ()
    remarks: tuple[str, ...] = ()
    paths: tuple[str, str] = ("a", "b")
    ranks: int = 1  # how many pairs of traces were compared
    replicas: bool = False  # ranks of one run were compared with each other
