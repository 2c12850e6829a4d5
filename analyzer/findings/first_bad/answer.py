"""What `first-bad` answers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from analyzer.model import Op, Value


class Cause(NamedTuple):
    slug: str
    explanation: str
    remedy: str | None = None
    zero: str | None = None  # the argument whose zero did it
    huge: bool = False  # whether the size of its operands did it


@dataclass(frozen=True)
class Source:
    """An op that made an inf, a nan or a large value. For a value from outside, its first reader, in phase "input"."""

    op: Op
    kind: str  # "nan", "inf", "-inf" or "large"
    value: Value | None  # the bad value that it made or read
    cause: str  # a slug of docs/first-bad.md
    explanation: str
    remedy: str | None = None
    evidence: tuple[str, ...] = ()  # the witness, where its operands came from, how they grew
    absorbed_by: Op | None = None  # of a harmless source
    repeats: int = 1  # how often this call site did the same


@dataclass(frozen=True)
class Harm:
    role: str  # "loss", "gradient", "parameter", "state" or "buffer"
    name: str
    step: int
    rank: int
    value: Value | None


@dataclass(frozen=True)
class FirstBad:
    verdict: Literal["bad", "clean", "inconclusive"]
    culprit: Source | None
    harm: Harm | None
    path: tuple[Op, ...]  # from the culprit to the harm, without views
    others: tuple[Source, ...]
    harmless: tuple[Source, ...]
    remarks: tuple[str, ...]
    steps: int
    ops: int
    gaps: tuple[str, ...]
    world_size: int = 1
