"""The events of a training loop. A listener overrides those that it needs; what it raises reaches the program."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from recorder.rules.harm import How


@dataclass(eq=False)
class Backward:
    roots: Sequence[Any]  # tensors or gradient edges
    is_nested: bool
    accumulates: bool  # into `grad`, unlike `torch.autograd.grad`
    creates_graph: bool
    has_finished: bool = False
    result: Sequence[Any] | None = None


class Readout(NamedTuple):
    """A call of a method that takes a tensor's elements out of torch."""

    how: How
    name: str  # as an answer calls it
    tensor: torch.Tensor
    result: object
    caller: FrameType


class Listener:
    readouts: tuple[str, ...] = ()  # the methods of `Tensor` that `read_out` is called for

    def begin_step(self) -> None:
        """Also when the running step gets another number."""

    def end_step(self) -> bool:
        """Only for a recorded step. Says whether it went bad, and so must be kept."""
        return False

    def loss_scaled(self, scaler: Any, loss: Any) -> None: ...

    def before_backward(self, backward: Backward) -> None: ...

    def backward_raised(self, error: Exception) -> None: ...

    def after_backward(self, backward: Backward) -> None:
        """However it ended."""

    def optimizer_called(self) -> None:
        """A closure may still run forward and backward before the update."""

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        """The gradients are still multiplied by `gradient_scale`. It is None if a fused optimizer will skip them."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_skip(self) -> None:
        """A gradient scaler has left the optimizer out."""

    def update_is_over(self) -> None:
        """Every listener has heard of an update, or a scaler has updated its scale."""

    def read_out(self, readout: Readout) -> None: ...

    def harm_met(self, news: str) -> None:
        """The program has met an inf or a nan in a way that is harm, though not to training."""

    def leave(self) -> None:
        """The recording has ended."""
