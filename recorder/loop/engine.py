"""Sends a direct call of autograd's engine, such as Megatron's, the way that every other backward pass goes."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from recorder.internals.patches import Patches
from recorder.internals.private import leave_frame_to_python, never_compiled

_autograd: Any = torch.autograd
_TorchsEngine: Any = torch._C._ImperativeEngine
_thread = threading.local()


class _Engine(_TorchsEngine):  # type: ignore[misc]
    """All instances stand for the one engine. Dynamo knows it by its class."""

    @leave_frame_to_python
    def run_backward(self, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        is_expected, _thread.expects_call = getattr(_thread, "expects_call", False), False
        if is_expected:
            return super().run_backward(tensors, *args, **kwargs)
        return run_directly(tensors, *args, **kwargs)


def patch_engine(patches: Patches) -> None:
    if type(_autograd.Variable._execution_engine) is _TorchsEngine:
        patches.apply(_autograd.Variable, "_execution_engine", _Engine())


@leave_frame_to_python
def call_engine(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`run` will call the engine, and that is no direct call."""
    try:
        _thread.expects_call = True
        return run(*args, **kwargs)
    finally:
        _thread.expects_call = False


@never_compiled
def run_directly(tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    roots = tuple(map(_without_placeholder, tensors)) if type(tensors) is tuple else tensors
    return call_engine(_autograd._engine_run_backward, roots, *args, **kwargs)


def _without_placeholder(root: Any) -> Any:
    """A pipeline frees an output by swapping it for `torch.empty(1)`, and comes here since `backward` refuses that."""
    if isinstance(root, torch.Tensor) and root.shape == (1,) and root.grad_fn is not None:
        return GradientEdge(root.grad_fn, root.output_nr)
    return root
