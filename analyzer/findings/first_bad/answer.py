"""What `first-bad` answers."""

from dataclasses import dataclass, field
from typing import Literal

from analyzer.reading.model import Frame, Op, Value


@dataclass(frozen=True)
class Meeting:
    """How the program came upon an inf or a nan, other than by training on it."""

    how: str  # a value of `recorder.rules.harm.How`
    text: str  # "`multinomial` raised on it at sample.py:31"
    step: int
    location: Frame | None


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
    met: Meeting | None = None  # of a noticed source


@dataclass(frozen=True)
class Harm:
    role: str  # "loss", "gradient", "parameter", "state", "buffer", "exception" or "output"
    name: str
    step: int
    rank: int
    value: Value | None
    met: Meeting | None = None  # None for harm to training


@dataclass(frozen=True)
class Data:
    """What the bad step was fed. None is "not known"."""

    samples: tuple[int | str, ...] = ()  # the dataset's indices of those that did it
    batch: int | None = None  # as `enumerate(loader)` counts
    epoch: int | None = None  # how often that loader had been gone through before
    indices: tuple[int | str, ...] = ()  # of the whole batch
    micro_batch: int | None = None  # of a step with several backward passes, from 0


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
    noticed: tuple[Source, ...] = ()  # no harm, but the program read them
    unseen: tuple[tuple[int, int], ...] = ()  # the first and last of each stretch of steps that the trace lacks
    above: float | None = None  # as given, or as the run stored it
    data: Data = Data()
    trace: str = field(default="TRACE", compare=False)  # how a next command names it, where no command line does

    @property
    def samples(self) -> tuple[int | str, ...]:
        return self.data.samples
