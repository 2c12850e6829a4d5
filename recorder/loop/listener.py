"""What a session tells whoever guards the run. The update's events also come in steps that are not recorded."""

from typing import Any

from torch.optim import Optimizer

from recorder.capture.trails.meetings import Met


class Listener:
    """Only the first three run inside `Session.safely`. What the others raise reaches the program."""

    def begin_step(self) -> None:
        pass

    def end_step(self) -> bool:
        """Whether the step went bad, and so must be kept."""
        return False

    def met(self, met: Met) -> None:
        """The program has met an inf or a nan in a way that is harm, though not to training."""

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        pass

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        """The gradients are still multiplied by `gradient_scale`. It is None if a fused optimizer will skip them."""

    def after_update(self, optimizer: Optimizer) -> None:
        pass

    def after_skip(self) -> None:
        """A gradient scaler has left the optimizer out."""

    def leave(self) -> None:
        """The recording has ended."""
