"""Keeps an optimizer from writing."""

import torch
from torch.optim import Optimizer

from recorder.internals.tensors import zero


class Hold:
    """A hook cannot cancel an update, but optimizers pass over a parameter whose gradient is None."""

    def __init__(self) -> None:
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []

    def begin(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def end(self, *, zeroed: bool = False) -> None:
        hidden, self._hidden = self._hidden, []
        for parameter, gradient in hidden:
            if zeroed:
                zero(gradient)
            parameter.grad = gradient


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
