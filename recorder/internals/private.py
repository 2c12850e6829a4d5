"""Private torch calls that several parts of the capture share."""

import io
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from operator import methodcaller
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Function = TypeVar("Function", bound=Callable[..., Any])
_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
if not hasattr(_frames, "set_code_exec_strategy"):  # by feature, since vendors' builds carry pre-release numbers
    raise ImportError(f"recording needs PyTorch 2.7 or later, and this is {torch.__version__}")

_leave = methodcaller("__exit__", None, None, None)


class Unobserved(io.IOBase):
    """Inside, the recorder's own tensor ops reach no mode, no subclass and no autograd graph.

    Ctrl-C can land in any Python code, and in an `__exit__` it would leave autograd off for good. A file's `__exit__`
    is written in C and only calls `close`, which is made of C callables here, so leaving runs no Python code.
    """

    closed = True  # or `close` would be called when the object is freed

    def __enter__(self) -> "Unobserved":
        guards: list[Any] = [torch._C.DisableTorchFunction()]
        undoing = chain(map(torch._C._set_grad_enabled, [torch.is_grad_enabled()]), map(_leave, guards))
        vars(self)["close"] = partial(any, undoing)
        try:
            guards[0].__enter__()
            guards.insert(0, torch._C._DisableTorchDispatch())
            guards[0].__enter__()
            torch._C._set_grad_enabled(False)
        except BaseException:
            self.close()
            raise
        return self


def is_unobserved() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def is_tracing() -> bool:
    """Whether a compiler is running the program on stand-ins, to learn its shapes and graph."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo away from a function and all that it calls, at no cost per call and without importing Dynamo."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def leave_frame_to_python(function: Function) -> Function:
    """Like `never_compiled`, but what it calls may be compiled."""
    only_this_frame = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, only_this_frame)
    return function


def add_step_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Dynamo guards on the optimizers' global hooks, so each new hook would compile `step`'s wrapper again.

    The wrapper only runs hooks, so it is left to Python for good; the update inside it stays compiled. Where a
    caller's graph swallows the wrapper whole, the same keys in every recording keep that to one more compilation.
    """
    wrapper: Callable[..., Any] = torch.optim.Optimizer.profile_hook_step(print)
    leave_frame_to_python(wrapper)
    for hooks, hook in ((_global_optimizer_pre_hooks, before), (_global_optimizer_post_hooks, after)):
        hooks[next(key for key in count(-1, -1) if key not in hooks)] = hook


def remove_step_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> None:
    for hooks, hook in ((_global_optimizer_pre_hooks, before), (_global_optimizer_post_hooks, after)):
        for key in [key for key, each in hooks.items() if each == hook]:
            del hooks[key]
