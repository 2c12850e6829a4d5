"""What `graph` is asked, and what it answers."""

import math
from dataclasses import dataclass, field
from typing import Literal

from analyzer.reading.model import Frame, Op, Value

# "carries": a bad value that came from the culprit. "holds": any other, such as a mask.
Status = Literal["culprit", "carries", "holds", "plain"]


@dataclass(frozen=True)
class View:
    step: int | None = None  # by default that of what is marked, or else the last
    backward: bool | None = None  # by default True if what is marked ran in a backward pass
    above: float | None = None
    module: str | None = None
    around: str | None = None
    depth: int | None = None
    full: bool = False
    fold: "Box | None" = None  # a folded box of this step's graph, to draw the inside of

    @property
    def part(self) -> str | None:
        """The name of the module or fold, if no more than that is drawn."""
        return self.fold.title if self.fold else self.module


@dataclass(frozen=True)
class Leaf:
    """A tensor that the drawn ops read and did not make."""

    name: str
    value: Value

    @property
    def variance(self) -> float | None:
        """Of the finite elements, with no Bessel correction. None if there are none or they were not measured."""
        summary = self.value.summary
        if summary is None or math.isnan(summary.rms):
            return None
        if summary.min == summary.max:
            return 0.0
        return max(0.0, (summary.rms - summary.mean) * (summary.rms + summary.mean))


@dataclass(frozen=True)
class Box:
    kind: Literal["op", "leaf", "fold", "outside", "harm"]
    title: str
    status: Status = "plain"
    remark: str | None = None  # why it is marked
    names: tuple[str, ...] = ()  # given by `rec.name`
    parts: bool = False  # the two runs part here
    chosen: bool = False  # by `around`
    module: str | None = None
    location: Frame | None = None
    value: Value | None = None  # what comes out of it; in the autograd graph, a gradient
    op: Op | None = None  # for an autograd node, its forward op
    size: int = 1  # how many ops or nodes it stands for
    leaves: tuple[Leaf, ...] = ()  # of a leaf, itself; of a fold, the first few that it hides
    leaf_count: int = 0
    members: tuple[int, ...] = field(default=(), repr=False)  # the indices of its ops or autograd nodes


@dataclass(frozen=True)
class Link:
    """From one of `Graph.boxes` to another, the way that values or gradients travel."""

    source: int
    target: int
    carries: bool


@dataclass(frozen=True)
class Graph:
    step: int
    backward: bool
    above: float | None
    headline: str
    remarks: tuple[str, ...]
    boxes: tuple[Box, ...]  # in the order of the forward pass; the harm is last
    links: tuple[Link, ...]
    size: int  # how many ops or nodes the boxes stand for
    ops: int
    gaps: tuple[str, ...]
