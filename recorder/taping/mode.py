"""The function mode through which the calls outside boxes reach the tape."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from recorder.internals.private import is_tracing, never_compiled
from recorder.loop.graphs import is_capturing

_C: Any = torch._C
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any], FrameType], Any]


class TapeMode(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._handler(func, args, kwargs or {}, sys._getframe(1))

    def depth(self) -> int | None:
        """Its place in this thread's stack of modes."""
        for depth in range(_C._len_torch_function_stack()):
            if _C._get_function_stack_at(depth) is self:
                return depth
        return None

    def take_out(self) -> int | None:
        """Also from under other modes. Returns where it was."""
        if (depth := self.depth()) is not None:
            above = _pop_down_to(depth + 1)
            _C._pop_torch_function_stack()
            _push(above)
        return depth

    def put_in(self, depth: int) -> None:
        if self.depth() is None:
            _push([self, *_pop_down_to(depth)])


def _pop_down_to(depth: int) -> list[Any]:
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack() - depth)][::-1]


def _push(modes: list[Any]) -> None:
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def is_staged() -> bool:
    """Whether calls are being traced, transformed or captured, so that their tensors are not the run's own."""
    return is_tracing() or _C._is_tracing() or _C._are_functorch_transforms_active() or is_capturing()
