"""Sees a tensor's elements leave torch by the tensor's own methods, most of which run no op."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from types import FrameType
from typing import Any

import torch

from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled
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
_RUN_NO_OP = ("numpy", "tolist", "__repr__", "__reduce_ex__")

Report = Callable[[How, torch.Tensor, str, object, FrameType], None]  # also gets the result, and the calling frame


class Readouts:
    def __init__(self, report: Report, methods: Sequence[str] = _RUN_NO_OP) -> None:
        self._report = report
        self._methods = methods
        self._patches = Patches()

    def install(self) -> None:
        for method in self._methods:
            reporting = _reporting(getattr(torch.Tensor, method), self._report, *_METHODS[method])
            self._patches.apply(torch.Tensor, method, reporting)

    def remove(self) -> None:
        self._patches.undo()


def _reporting(method: Callable[..., Any], report: Report, how: How, name: str) -> Callable[..., Any]:
    @wraps(method)
    @never_compiled
    def read_out(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        if not torch.compiler.is_compiling():
            report(how, tensor, name, result, sys._getframe(1))
        return result

    return read_out
