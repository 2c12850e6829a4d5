"""Records as an op what a kernel that passes no dispatcher has done in an autograd `Function` or a Triton launch.

Such a kernel is known only by its effect: a tensor that holds other elements than the last op left in it.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx, _SingleLevelFunction

from recorder.capture.gate import Gate
from recorder.capture.hooks.foreign_call import ForeignCall, Ledger
from recorder.capture.hooks.observer import Observer
from recorder.capture.ledger.arguments import tensors_in
from recorder.internals.functions import present_apply
from recorder.internals.late_import import WhenImported
from recorder.internals.patches import Patches
from recorder.internals.private import is_unobserved, leave_frame_to_python, never_compiled
from recorder.internals.tensors import node_of
from recorder.tracefile.schema import OpFlag

_SITE = "nananalyze_site"
_LAUNCHERS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


class Foreign:
    def __init__(self, gate: Gate, observer: Observer, ledger: Ledger) -> None:
        self._gate, self._observer, self._ledger = gate, observer, ledger
        self._patches = Patches()
        self._imports = [WhenImported(name, partial(self._patch_launcher, kind)) for name, kind in _LAUNCHERS.items()]
        self._running: dict[int, list[ForeignCall]] = {}  # by thread, innermost last

    def install(self) -> None:
        patch, apply, backward = self._patches.apply, present_apply(), BackwardCFunction.apply
        saved, save = inspect.getattr_static(BackwardCFunction, "saved_tensors"), FunctionCtx.save_for_backward
        run, report = self._run, self._report_tensors

        @leave_frame_to_python
        def apply_forward(kind: type, *args: Any, **kwargs: Any) -> Any:
            return run(kind, None, (*args, *kwargs.values()), partial(apply, kind, *args, **kwargs))

        @leave_frame_to_python
        def apply_backward(context: Any, *args: Any) -> Any:
            return run(context._forward_cls, context, args, partial(backward, context, *args))

        @wraps(save)
        @leave_frame_to_python
        def save_for_backward(context: Any, *tensors: Any) -> None:
            save(context, *(tensors if torch.compiler.is_dynamo_compiling() else report(tensors, False)))

        patch(_SingleLevelFunction, "apply", classmethod(apply_forward))
        patch(BackwardCFunction, "apply", apply_backward)
        patch(FunctionCtx, "save_for_backward", save_for_backward)
        # Reading them a second time would run a checkpoint's recomputation again, so we see the function read them.
        patch(
            BackwardCFunction,
            "saved_tensors",
            property(never_compiled(lambda context: report(saved.__get__(context), True))),
        )
        for each in self._imports:
            each.install()

    def remove(self) -> None:
        for each in self._imports:
            each.remove()
        self._patches.undo()

    def _patch_launcher(self, kind: str, module: ModuleType) -> None:
        launch = getattr(module, kind).run

        @wraps(launch)
        @leave_frame_to_python
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            action = partial(launch, kernel, *args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                return action()
            return self._launch(kernel, (*args, *kwargs.values()), action)

        self._patches.apply(getattr(module, kind), "run", run)

    @never_compiled
    def _launch(self, kernel: Any, args: tuple[Any, ...], action: Callable[[], Any]) -> Any:
        """Triton's interpreter copies its arguments with ops of torch, which would pass for the program's."""
        if not self._is_recording():
            return action()
        hidden = partial(self._gate.mode.run_replaced_by, None, action)
        if running := self._running.get(threading.get_ident()):
            self._gate.safely(running[-1].add_inputs, tensors_in(args))
            return hidden()
        return self._follow(self._begin(f"triton.{kernel.fn.__name__}.launch", args, None), hidden)

    @leave_frame_to_python
    def _run(self, kind: type, context: Any, args: tuple[Any, ...], action: Callable[[], Any]) -> Any:
        if kind.__module__.startswith("torch.") or not self._is_recording():  # torch's own launch no such kernel
            return action()
        name = f"function.{kind.__name__}.{'forward' if context is None else 'backward'}"
        return self._follow(self._begin(name, args, context), action)

    @never_compiled
    def _is_recording(self) -> bool:
        return self._gate.sees_ops() and not is_unobserved() and not torch._C._are_functorch_transforms_active()

    @never_compiled
    def _begin(self, name: str, args: tuple[Any, ...], context: Any) -> ForeignCall | None:
        begun: list[ForeignCall] = []
        self._gate.safely(self._start, name, args, context, begun)
        if begun:
            self._running.setdefault(threading.get_ident(), []).append(begun[0])
            self._gate.mode.handler = self._handle
        return begun[0] if begun else None

    def _start(self, name: str, args: tuple[Any, ...], context: Any, begun: list[ForeignCall]) -> None:
        tensors = tensors_in((args, list(vars(context).values()) if context is not None else ()))
        for outer in self._running.get(threading.get_ident(), [])[-1:]:
            outer.notice_writes(tensors)
        if call := ForeignCall.begin(self._ledger, name, tensors):
            if context is not None and (forward := context.metadata.get(_SITE)):
                call.site = copy.copy(call.site)
                call.site.stack_id, call.site.own_flags = forward, int(OpFlag.OWN_STACK)
            begun.append(call)

    @leave_frame_to_python
    def _follow(self, call: ForeignCall | None, action: Callable[[], Any]) -> Any:
        result = None
        try:
            result = action()
            return result
        finally:
            if call is not None:
                self._end(call, result)

    @never_compiled
    def _end(self, call: ForeignCall, result: object) -> None:
        running = self._running[thread := threading.get_ident()]
        running.remove(call)
        if not running:
            del self._running[thread]
        if not self._running:
            self._gate.mode.handler = self._observer.handle
        self._gate.safely(self._finish, call, tensors_in(result))

    def _finish(self, call: ForeignCall, results: list[torch.Tensor]) -> None:
        call.finish(results)
        for node in map(node_of, results):
            if isinstance(node, BackwardCFunction):
                node.metadata.setdefault(_SITE, call.site.stack_id)

    @never_compiled
    def _report_tensors(self, tensors: Iterable[Any], are_read: bool) -> Any:
        for call in self._running.get(threading.get_ident(), [])[-1:]:
            self._gate.safely(call.add_inputs if are_read else call.add_suspects, tensors_in(tuple(tensors)))
        return tensors

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op may read what a kernel has written before the function returns."""
        running = self._running.get(threading.get_ident()) if self._gate.is_recording else None
        if not running:
            return self._observer.handle(func, args, kwargs)
        call = running[-1]
        self._gate.safely(lambda: call.before_op(self._observer.operator_of(func), args, kwargs))
        result = self._observer.handle(func, args, kwargs)
        self._gate.safely(lambda: call.after_op(self._observer.operator_of(func), tensors_in(result)))
        return result
