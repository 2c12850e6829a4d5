"""What `grads` answers."""

from dataclasses import dataclass
from typing import Literal

from analyzer.reading.model import Frame

Status = Literal["ok", "none", "zero", "non-finite", "not-updated", "frozen"]


@dataclass(frozen=True)
class Reason:
    """Why a tensor does not learn. The slugs are listed in docs/gradients.md."""

    slug: str
    explanation: str
    location: Frame | None = None
    remedy: str | None = None
    library_location: Frame | None = None  # where the user's line only called a library other than torch


@dataclass(frozen=True)
class Parameter:
    """A parameter, or a tensor named with `rec.name`, as it was in `step`."""

    name: str
    status: Status
    reason: Reason | None  # None when the status is "ok"
    step: int
    shape: tuple[int, ...]
    dtype: str
    gradient_norm: float | None
    moved: bool | None  # None if no update was recorded
    optimizer: str | None
    trainable: bool  # whether it is meant to learn, so that any status but "ok" is a finding


@dataclass(frozen=True)
class Layer:
    """The parameters that one module owns itself, taken together."""

    name: str
    elements: int
    gradient_rms: float
    weight_rms: float | None


@dataclass(frozen=True)
class Grads:
    verdict: Literal["bad", "clean", "inconclusive"]
    parameters: tuple[Parameter, ...]
    layers: tuple[Layer, ...]  # in the order in which the forward pass of `layers_step` used them
    layers_step: int | None
    trend: Literal["vanishing", "exploding"] | None  # on the way from the last layer back to the first
    remarks: tuple[str, ...]
    steps: int
    rank: int
    ops: int
    gaps: tuple[str, ...]
