"""Sees a tensor's elements leave torch by the tensor's own methods, most of which run no op."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled
from recorder.loop.listener import Listener, Readout
from recorder.rules.harm import How

_METHODS = {
    "numpy": (How.READ, "numpy"),
    "tolist": (How.READ, "tolist"),
    "__repr__": (How.PRINTED, "print"),
    "__reduce_ex__": (How.SAVED, "save"),
    "item": (How.READ, "item"),
    "__float__": (How.READ, "item"),
    "__bool__": (How.TESTED, "bool"),
}


def patch_readouts(patches: Patches, listeners: list[Listener]) -> None:
    for method in _METHODS:
        if interested := [listener for listener in listeners if method in listener.readouts]:
            patches.apply(torch.Tensor, method, _reporting(method, interested))


def _reporting(method: str, listeners: list[Listener]) -> Callable[..., Any]:
    original, (how, name) = getattr(torch.Tensor, method), _METHODS[method]

    @wraps(original)
    @never_compiled
    def read_out(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if not torch.compiler.is_compiling():
            for listener in listeners:
                listener.read_out(Readout(how, name, tensor, result, sys._getframe(1)))
        return result

    return read_out
