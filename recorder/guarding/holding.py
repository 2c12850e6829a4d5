"""Keeps an optimizer from writing, and puts buffers back."""

from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from recorder.capture.layouts import unwrapped
from recorder.capture.private import Unobserved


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
                with Unobserved():
                    unwrapped(gradient).zero_()
            parameter.grad = gradient


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Copies:
    """Tensors as they were when this was made."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        with Unobserved():
            plain = (unwrapped(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
            self._pairs = [(tensor, tensor.clone()) for tensor in plain]

    def restore(self) -> None:
        with Unobserved():
            for tensor, copy in self._pairs:
                with torch._C._InferenceMode(tensor.is_inference()):
                    torch._C._set_grad_enabled(False)  # the guard may have turned it on, and puts it back
                    _put_back(tensor, copy)


def _put_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if tensor.shape != copy.shape:  # as a quantization observer resizes its buffers
        tensor.data = copy.clone()
    elif tensor.layout != torch.strided or not torch.equal(tensor, copy):  # an expanded tensor cannot be written
        tensor.copy_(copy)
