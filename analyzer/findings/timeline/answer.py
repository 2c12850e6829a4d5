"""What `timeline` answers."""

from dataclasses import dataclass
from typing import Literal

from analyzer.reading.model import Frame, Op

Quantity = Literal["activation", "weight", "gradient"]


@dataclass(frozen=True)
class Point:
    """One step. None is "not known"."""

    step: int
    recorded: bool  # False for a step that `watch` ran unrecorded and kept only the history of
    loss: float | None
    gradient_norm: float | None  # over all gradients, before clipping and without the loss scale
    activation: float | None = None  # the largest that the forward pass made; inf or nan only in a step that went bad
    module: str | None = None  # where that was
    skipped: bool = False  # by `GradScaler`


@dataclass(frozen=True)
class Series:
    """One number for each of `Timeline.points`."""

    name: str
    numbers: tuple[float | None, ...]
    limit: float | None = None  # of a module's activations: the largest finite number of their dtype


@dataclass(frozen=True)
class Growth:
    name: str  # of a module, or of a parameter
    quantity: Quantity
    step: int  # from this step on it stayed above its early level
    early: float
    last: float


@dataclass(frozen=True)
class Extreme:
    """A module's largest or smallest tensor over the whole trace."""

    module: str  # or `file:line`, for ops outside any module
    phase: str
    dtype: str
    magnitude: float
    op_id: str
    op: str
    location: Frame | None
    share_of_limit: float  # of the dtype's largest finite number


@dataclass(frozen=True)
class Spike:
    """A step whose gradient was far larger than any of late. It is no harm."""

    step: int
    norm: float
    usual: float  # the largest norm of the steps before it
    op: Op | None  # where the size came in; None unless this step and an ordinary one were recorded
    samples: tuple[int | str, ...] = ()  # the dataset's index of the one that did it
    batch: int | None = None
    epoch: int | None = None


@dataclass(frozen=True)
class Timeline:
    points: tuple[Point, ...]
    activations: tuple[Series, ...]  # by module
    gradients: tuple[Series, ...]  # norms, by parameter
    growth: tuple[Growth, ...]  # what began first comes first
    headroom: tuple[Extreme, ...]  # for each module, what came closest to its dtype's limit; the closest first
    float16_overflow: tuple[Extreme, ...]  # `magnitude` is the largest element
    float16_underflow: tuple[Extreme, ...]  # `magnitude` is the rms
    rank: int
    ops: int
    gaps: tuple[str, ...]
    spikes: tuple[Spike, ...] = ()
    weights: tuple[Series, ...] = ()  # the largest magnitude, by parameter
    world_size: int = 1

    def series_of(self, growth: Growth) -> Series:
        among = {"activation": self.activations, "weight": self.weights, "gradient": self.gradients}[growth.quantity]
        return next(series for series in among if series.name == growth.name)
