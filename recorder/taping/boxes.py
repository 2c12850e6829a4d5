"""Makes single entries of calls that run much code, or code that no mode may see: modules, compiled functions and more.

Inside a box the mode is off, so a model runs as it does unwatched.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from recorder.internals.eagerness import is_compile_wrapper
from recorder.internals.functions import present_apply
from recorder.internals.late_import import WhenImported
from recorder.internals.patches import Patches
from recorder.internals.private import leave_frame_to_python, never_compiled
from recorder.loop import engine
from recorder.stacks.modules import is_built
from recorder.taping import assertions
from recorder.taping.frameworks import hide_when_imported
from recorder.taping.models import variables_of
from recorder.taping.taper import Opening, Taper

Roots = Callable[[tuple[Any, ...]], Sequence[Module] | None]  # the modules that a call runs; None if it is no box
_TRANSFORMS = (("torch._functorch.apis", "vmap_impl"), ("torch._functorch.eager_transforms", "grad_and_value_impl"))


class Boxes:
    def __init__(self, taper: Taper, before_replayed_call: Callable[[object], None]) -> None:
        self._taper = taper
        self._before_replayed_call = before_replayed_call
        self._patches = Patches()
        self._compiled: list[weakref.ref[Any]] = []
        dynamo = WhenImported("torch._dynamo.eval_frame", self._box_compiled_functions)
        self._imports = [dynamo, *hide_when_imported(self._hide)]
        self._is_installed = False

    def install(self) -> None:
        self._is_installed, patch = True, self._patches.apply
        patch(Module, "__call__", self._boxed(Module.__call__, _called_module))
        patch(_SingleLevelFunction, "apply", classmethod(self._boxed(present_apply(), lambda args: (), _apply_again)))
        for scripted in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            patch(scripted, "__call__", self._boxed(scripted.__call__, lambda args: ()))
        patch(torch, "from_numpy", self._loose(torch.from_numpy))
        for owner in (Module, Optimizer):
            patch(owner, "zero_grad", self._on_gradients(owner.zero_grad))
        patch(GradScaler, "_unscale_grads_", self._on_gradients(GradScaler._unscale_grads_))
        self._hide(GradScaler, "update")
        patch(engine, "run_directly", self._boxed(engine.run_directly, lambda args: ()))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            clip = self._clipping(getattr(torch.nn.utils, name))
            for owner_module in (torch.nn.utils, torch.nn.utils.clip_grad):
                patch(owner_module, name, clip)
        for module_name, name in _TRANSFORMS:
            module = import_module(module_name)
            patch(module, name, self._boxed(getattr(module, name), lambda args: _modules_reached(args[0], ())))
        for each in self._imports:
            each.install()

    def remove(self) -> None:
        self._is_installed = False
        for each in self._imports:
            each.remove()
        self._patches.undo()
        while self._compiled:
            if cell := _cell_of(self._compiled.pop()()):
                cell.cell_contents = cell.cell_contents.__wrapped__

    def _boxed(
        self, func: Callable[..., Any], roots_of: Roots, replayed: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        taper, open_box, replayed = self._taper, self._open, replayed or func

        @wraps(func)
        @leave_frame_to_python
        def box(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or taper.is_in_box or not (opening := open_box(replayed, args, kwargs, roots_of)):
                return func(*args, **kwargs)
            try:
                result = func(*args, **kwargs)
            except BaseException as error:
                taper.close(opening, None, error)
                raise
            taper.close(opening, result)
            return result

        return box

    @never_compiled
    def _open(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, roots_of: Roots) -> Opening | None:
        if not self._taper.is_taping():
            self._before_replayed_call(args[0] if args else None)
            return None
        roots = roots_of(args)
        return None if roots is None else self._taper.open_box(func, args, kwargs, sys._getframe(2), roots)

    def _loose(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that no mode is told of."""
        taper = self._taper

        @never_compiled
        def tape(args: tuple[Any, ...]) -> Any:
            return taper.handle(func, args, {}, sys._getframe(2)) if taper.is_taping() else func(*args)

        @wraps(func)
        @leave_frame_to_python
        def loose(*args: Any) -> Any:
            return func(*args) if is_dynamo_compiling() else tape(args)

        return loose

    def _hide(self, owner: Any, name: str) -> None:
        if name in vars(owner):
            self._patches.apply(owner, name, self._hidden(vars(owner)[name]))

    def _hidden(self, func: Callable[..., Any]) -> Callable[..., Any]:
        taper = self._taper

        @wraps(func)
        @leave_frame_to_python
        def hidden(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not (opening := taper.hide()):
                return func(*args, **kwargs)
            try:
                return func(*args, **kwargs)
            finally:
                taper.close(opening)

        return hidden

    def _on_gradients(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """A replay starts without gradients, so it needs such a call only after a backward pass."""
        boxed, hidden, has_gradients = self._boxed(func, lambda args: ()), self._hidden(func), self._has_gradients

        @wraps(func)
        @leave_frame_to_python
        def on_gradients(*args: Any, **kwargs: Any) -> Any:
            return (func if is_dynamo_compiling() else boxed if has_gradients() else hidden)(*args, **kwargs)

        return on_gradients

    @never_compiled
    def _has_gradients(self) -> bool:
        return self._taper.reel.tape.has_backward or not self._taper.is_taping()

    def _clipping(self, func: Callable[..., Any]) -> Callable[..., Any]:
        boxed, note_clip = self._on_gradients(func), self._note_clip

        @wraps(func)
        @leave_frame_to_python
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return func(parameters, *args, **kwargs)
            leaves = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            norm = boxed(leaves or parameters, *args, **kwargs)  # torch warns of a generator that was empty
            note_clip(leaves, args[0] if args else kwargs.get("max_norm"), norm)
            return norm

        return clip

    @never_compiled
    def _note_clip(self, leaves: list[torch.Tensor], limit: object, norm: object) -> None:
        tape = self._taper.reel.tape
        if isinstance(limit, int | float) and isinstance(norm, torch.Tensor) and self._taper.is_taping():
            slot = tape.slot_of(norm)
            tape.clips += [(leaves, float(limit), probe) for probe in tape.probes[-1:] if slot and probe.item is slot]

    def _box_compiled_functions(self, eval_frame: ModuleType) -> None:
        """Dynamo would trace the mode. The box goes inside its wrapper, which the program may hold already."""
        wrap = eval_frame._TorchDynamoContext.__call__

        @wraps(wrap)
        def wrap_and_box(*args: Any, **kwargs: Any) -> Any:
            self._box_compiled(wrapper := wrap(*args, **kwargs))
            return wrapper

        self._patches.apply(eval_frame._TorchDynamoContext, "__call__", wrap_and_box)
        for item in gc.get_objects():
            if type(item) is FunctionType and item.__globals__ is vars(eval_frame):
                self._box_compiled(item)

    def _box_compiled(self, wrapper: object) -> None:
        if self._is_installed and (cell := _cell_of(wrapper)):
            function = cell.cell_contents
            replayed = partial(_call_compiled, weakref.ref(wrapper), function)
            cell.cell_contents = self._boxed(function, partial(_modules_reached, function), replayed)
            self._compiled = [*(each for each in self._compiled if each() is not None), weakref.ref(wrapper)]


def _cell_of(wrapper: object) -> CellType | None:
    """Where Dynamo's wrapper keeps the function that it compiles."""
    if not isinstance(wrapper, FunctionType) or not is_compile_wrapper(wrapper.__code__):
        return None
    return dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)).get("fn")


def _call_compiled(wrapper: "weakref.ref[Any]", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (wrapper() or function)(*args, **kwargs)


def _apply_again(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Through the recorder's own patch, which is on only in a replay."""
    return present_apply()(kind, *args, **kwargs)


def _called_module(args: tuple[Any, ...]) -> Sequence[Module] | None:
    """Under DDP, Lightning runs its whole `training_step` as the module's `forward`, and that logs."""
    module = args[0]
    inner = module.module if isinstance(module, DistributedDataParallel) else module
    is_redirected = "_ForwardRedirection" in getattr(vars(inner).get("forward"), "__qualname__", "")
    return None if is_redirected or type(module) in assertions.MODULES or not is_built(module) else (module,)


def _modules_reached(function: object, args: tuple[Any, ...]) -> Sequence[Module]:
    reached = (function, *args, *(item for _, _, item in variables_of(function)))
    return [item for item in reached if issubclass(type(item), Module) and is_built(item)]  # type: ignore[misc, arg-type]
