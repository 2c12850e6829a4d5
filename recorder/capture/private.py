"""Private torch calls that several parts of the capture share."""

from collections.abc import Callable
from itertools import count
from types import TracebackType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
if not hasattr(_frames, "set_code_exec_strategy"):  # by feature, since vendors' builds carry pre-release numbers
    raise ImportError(f"recording needs PyTorch 2.7 or later, and this is {torch.__version__}")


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
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def keep_dynamo_from_step_hooks(handles: list[Any]) -> None:
    """Dynamo guards on the optimizers' global hooks, so each new hook would compile `step`'s wrapper again.

    The wrapper only runs hooks, so it is left to Python for good; the update inside it stays compiled. Where a
    caller's graph swallows the wrapper whole, the same keys in every recording keep that to one more compilation.
    """
    only_this_frame = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(torch.optim.Optimizer.profile_hook_step(print).__code__, only_this_frame)
    for handle in handles:
        hooks = handle.hooks_dict_ref()
        key = next(key for key in count(-1, -1) if key not in hooks)
        hooks[key], handle.id = hooks.pop(handle.id), key
