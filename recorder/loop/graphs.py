"""Follows CUDA graphs. During a capture a wait for the device is an error, and a launch becomes part of the graph."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled
from recorder.loop.listener import Listener
from recorder.stacks.sources import within_torch

_KINDS = (("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph"))
_capturing: set[int] = set()  # the graphs' ids


def is_capturing() -> bool:
    """A capture forbids a wait on any thread and stream. One that has begun unseen shows only on its own stream."""
    return bool(_capturing) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class Graphs:
    """Inductor's own graphs are not reported, since they lie inside a compiled region, which is seen as a whole."""

    def __init__(self, listeners: list[Listener], is_ours: Callable[[], bool]) -> None:
        self._listeners = listeners
        self._is_ours = is_ours

    def patch(self, patches: Patches) -> None:
        _capturing.clear()  # the last recording may have ended in a capture
        for kind in filter(None, (getattr(getattr(torch, module, None), name, None) for module, name in _KINDS)):
            for name, handler in (("capture_begin", self._begin), ("capture_end", self._end), ("replay", self._replay)):
                patches.apply(kind, name, _handled(getattr(kind, name), handler))

    def _begin(self, call: Callable[[], Any], graph: object) -> Any:
        for listener in self._listeners if self._is_the_programs() else ():
            listener.before_capture()
        was_capturing = id(graph) in _capturing
        _capturing.add(id(graph))
        try:
            return call()
        except BaseException:
            if not was_capturing:
                self._end(lambda: None, graph)
            raise

    def _end(self, call: Callable[[], Any], graph: object) -> Any:
        try:
            return call()
        finally:
            _capturing.discard(id(graph))
            for listener in () if _capturing else self._listeners:
                listener.after_capture()

    def _replay(self, call: Callable[[], Any], graph: object) -> Any:
        for listener in self._listeners if self._is_the_programs() else ():
            listener.before_graph_replay()
        return call()

    def _is_the_programs(self) -> bool:
        frame: Any = sys._getframe()
        while frame.f_code.co_filename == __file__ or within_torch(frame.f_code.co_filename) == "cuda/graphs.py":
            if (frame := frame.f_back) is None:  # autograd's thread runs a graphed callable's backward
                return self._is_ours()
        return self._is_ours() and not within_torch(frame.f_code.co_filename).startswith("_inductor/")


def _handled(method: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    @never_compiled
    def handled(graph: object, *args: Any, **kwargs: Any) -> Any:
        return handler(lambda: method(graph, *args, **kwargs), graph)

    return handled
