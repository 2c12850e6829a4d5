"""Finds a step's losses, in the live run and in a replay alike."""

from collections.abc import Callable
from typing import Any

import torch

from recorder.loop.listener import Backward, Listener
from recorder.taping.tape import Why


class Losses(Listener):
    """A scaled root may overflow, so what counts is the loss that the scaler was given."""

    def __init__(self, found: Callable[[Why, torch.Tensor, bool], None]) -> None:
        self._found = found  # also learns whether the loss is trained on
        self._is_scaled = False

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self._is_scaled = self._is_scaled or loss is not None
        self._report([loss], is_trained=True)

    def loss_released(self, loss: torch.Tensor) -> None:
        self._report([loss], is_trained=True)

    def before_backward(self, backward: Backward) -> None:
        if not backward.is_nested:
            self._report([] if self._is_scaled else list(backward.roots), is_trained=backward.accumulates)
            self._is_scaled = False

    def _report(self, losses: list[Any], *, is_trained: bool) -> None:
        with torch._C.DisableTorchFunction():
            for loss in losses:
                if isinstance(loss, torch.Tensor):
                    self._found(Why.LOSS if loss.numel() == 1 else Why.ROOT, loss, is_trained)
