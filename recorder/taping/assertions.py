"""Calls whose kernels assert on a nan. That ends a device's context, so the step must be replayed before them."""

from collections.abc import Callable
from typing import Any

import torch

from recorder.internals.devices import is_batched
from recorder.taping.packing import tensors_in

FUNCTIONS = ("binary_cross_entropy", "multinomial")
MODULES = (torch.nn.BCELoss,)


def will_assert(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """It waits for the device."""
    tensors = [each for each in tensors_in((args, kwargs)) if each.is_floating_point() and is_batched(each.device)]
    return bool(tensors) and not torch.stack([each.isfinite().all() for each in tensors]).all()


def on_host(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """There the same refusal is an ordinary exception."""
    settings = {name: _moved(each) for name, each in kwargs.items() if name not in ("generator", "out")}
    with torch.random.fork_rng(devices=()):
        return func(*map(_moved, args), **settings)


def _moved(item: object) -> object:
    return item.cpu() if isinstance(item, torch.Tensor) else item
