"""Private torch calls that several parts of the capture share."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


class Unobserved:
    """Inside, the recorder's own tensor ops reach no mode, no subclass and no autograd graph."""

    def __enter__(self) -> None:
        self._grad_was_enabled = torch.is_grad_enabled()
        self._no_function: Any = torch._C.DisableTorchFunction()
        self._no_function.__enter__()
        self._no_dispatch: Any = torch._C._DisableTorchDispatch()
        self._no_dispatch.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        torch._C._set_grad_enabled(self._grad_was_enabled)
        self._no_dispatch.__exit__(None, None, None)
        self._no_function.__exit__(None, None, None)


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo away from a function and all that it calls, at no cost per call and without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function
    disabled: Function = torch._disable_dynamo(function)
    return disabled
