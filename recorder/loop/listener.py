"""The events of a training loop. A listener overrides those that it needs; what it raises reaches the program."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from recorder.internals.private import Unobserved
from recorder.loop.framework import Framework
from recorder.rules.harm import How


@dataclass(eq=False)
class Backward:
    roots: Sequence[Any]  # tensors or gradient edges
    is_nested: bool
    accumulates: bool  # into `grad`, unlike `torch.autograd.grad`
    creates_graph: bool
    has_finished: bool = False
    result: Sequence[Any] | None = None

    def nodes(self) -> list[Any]:
        """Those that it starts from."""
        nodes = (root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in self.roots)
        return [node for node in nodes if node is not None]


class Readout(NamedTuple):
    """A call of a method that takes a tensor's elements out of torch."""

    how: How
    name: str  # as an answer calls it
    tensor: torch.Tensor
    result: object
    caller: FrameType


@dataclass(eq=False, frozen=True)
class LoadedBatch:
    """What a DataLoader has handed out."""

    indices: Sequence[Any] | None  # into its dataset, one for each row; None where they are not known
    number: int  # as `enumerate(loader)` counts
    epoch: int  # how often the loader has been gone through before

    def facts(self) -> dict[str, Any]:
        return {"batch": self.number, "epoch": self.epoch, "indices": plain_indices(self.indices or ())}


def plain_indices(indices: Sequence[Any]) -> list[int | str]:
    """A sampler may draw NumPy's integers, tensors, or keys of any kind."""
    with Unobserved():
        return [
            int(each) if hasattr(each, "__index__") and not getattr(each, "ndim", 0) else str(each) for each in indices
        ]


class Listener:
    readouts: tuple[str, ...] = ()  # the methods of `Tensor` that `read_out` is called for

    def begin_step(self) -> None:
        """Also when the running step gets another number."""

    def end_step(self) -> bool:
        """Only for a recorded step. Says whether it went bad, and so must be kept."""
        return False

    def before_loading(self, in_workers: bool) -> None: ...

    def after_loading(self, batch: LoadedBatch | None, contents: object) -> None:
        """`batch` is None if the loader had no more, or raised."""

    def framework_called(self, framework: Framework) -> None:
        """For a backward pass or an update."""

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        """`loss` is None where only the gradients are at hand, as in a pipeline."""

    def loss_released(self, loss: torch.Tensor) -> None:
        """Its elements are about to be freed, so the backward pass will not show them."""

    def scale_used(self, scale: float, *, is_skipped: bool) -> None:
        """By a framework's update, which has ended. No op shows that, as one does for `GradScaler`."""

    def before_backward(self, backward: Backward) -> None: ...

    def backward_on_another_thread(self) -> None:
        """It is called on that thread."""

    def backward_raised(self, error: Exception) -> None: ...

    def after_backward(self, backward: Backward) -> None:
        """However it ended."""

    def optimizer_called(self) -> None:
        """A closure may still run forward and backward before the update."""

    def before_closure(self, optimizer: Optimizer) -> None: ...

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        """The gradients are still multiplied by `gradient_scale`. It is None if a fused optimizer will skip them."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_skip(self, *, is_scaled: bool) -> None:
        """The optimizer was left out, since the gradients are not finite. A framework does so with no scale too."""

    def update_is_over(self) -> None:
        """Every listener has heard of an update, or a scaler has updated its scale, and no backward pass is running."""

    def before_capture(self) -> None:
        """Of a CUDA graph. No other event comes until `after_capture`."""

    def after_capture(self) -> None: ...

    def before_graph_replay(self) -> None: ...

    def read_out(self, readout: Readout) -> None: ...

    def harm_met(self, news: str) -> None:
        """The program has met an inf or a nan in a way that is harm, though not to training."""

    def leave(self) -> None:
        """The recording has ended."""
