"""Patches the frameworks once the program has imported them, and turns their calls into the loop's events."""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch

from recorder.internals.late_import import WhenImported
from recorder.internals.patches import Patches, with_subclasses
from recorder.internals.private import leave_frame_to_python, never_compiled
from recorder.loop.framework import Framework
from recorder.loop.frameworks import deepspeed, megatron
from recorder.loop.frameworks.deepspeed import DeepSpeed
from recorder.loop.frameworks.megatron import Megatron
from recorder.loop.listener import Listener
from recorder.loop.scalers import Scalers
from recorder.stacks.sites import as_part_of_update, as_scaling_of_loss

Call = Callable[[], Any]
Handler = Callable[..., Any]  # takes the call to make, and then that call's arguments


class Frameworks:
    def __init__(self, listeners: list[Listener], is_ours: Callable[[], bool], scalers: Scalers) -> None:
        self._listeners, self._is_ours, self._scalers = listeners, is_ours, scalers
        self._patches = Patches()
        self._imports = [
            WhenImported(deepspeed.ENGINE_MODULE, self._patch_deepspeed),
            WhenImported(deepspeed.PIPELINE_MODULE, self._patch_deepspeed_pipeline),
            WhenImported(megatron.OPTIMIZER_PACKAGE, self._patch_megatron),
            WhenImported(megatron.SCHEDULES_MODULE, self._patch_megatron_pipeline),
        ]
        self._released: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.is_updating = False  # in which the optimizer may step once for each group of parameters

    def install(self) -> None:
        for each in self._imports:
            each.install()

    def remove(self) -> None:
        for each in self._imports:
            each.remove()
        self._patches.undo()

    def _patch_deepspeed(self, module: ModuleType) -> None:
        for name in ("backward", "scale"):
            self._patch(module.DeepSpeedEngine, name, partial(self._scale, DeepSpeed))
        for name in deepspeed.GRADIENT_HANDLERS:
            self._patch(module.DeepSpeedEngine, name, lambda call, *args, **kwargs: as_part_of_update(call))
        self._patch(module.DeepSpeedEngine, "_take_model_step", partial(self._update, DeepSpeed))

    def _patch_deepspeed_pipeline(self, module: ModuleType) -> None:
        self._patch(module.PipelineEngine, "_exec_backward_pass", self._receive_gradients)

    def _patch_megatron(self, package: ModuleType) -> None:
        for kind in with_subclasses(package.optimizer.MegatronOptimizer):
            self._patch(kind, "scale_loss", partial(self._scale, Megatron))
            self._patch(kind, "step", partial(self._update, Megatron))

    def _patch_megatron_pipeline(self, module: ModuleType) -> None:
        self._patch(module, "deallocate_output_tensor", self._release_output)

    def _patch(self, owner: Any, name: str, handler: Handler) -> None:
        if (original := vars(owner).get(name)) is None:  # in this release, or in this subclass
            return

        @wraps(original)
        @leave_frame_to_python
        def patched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_ours():
                return original(*args, **kwargs)
            return handler(partial(original, *args, **kwargs), *args, **kwargs)

        self._patches.apply(owner, name, patched)

    @leave_frame_to_python
    def _scale(self, kind: type[Framework], call: Call, owner: Any, loss: Any = None, *args: Any, **kwargs: Any) -> Any:
        framework = self._meet(kind, owner, None if id(loss) in self._released else loss)
        return as_scaling_of_loss(call) if framework.is_enabled() else call()

    @leave_frame_to_python
    def _receive_gradients(self, call: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """A later stage of the pipeline has scaled them."""
        self._meet(DeepSpeed, engine, None)
        return call()

    def _release_output(self, call: Call, out: Any, deallocate_pipeline_outputs: bool = False) -> Any:
        """Megatron swaps a stage's output for unwritten memory before the backward pass, even if it is the loss."""
        if deallocate_pipeline_outputs and isinstance(out, torch.Tensor):
            self._released[id(out)] = out
            if out.numel() == 1:
                self._scalers.before_release(out)
        return call()

    @leave_frame_to_python
    def _update(self, kind: type[Framework], call: Call, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_updating:
            return call()
        framework = self._begin_update(kind, owner)
        finish = partial(self._finish_update, framework, framework.get_scale(), self._scalers.update_will_follow)
        try:
            self.is_updating = True
            result = as_part_of_update(call)
        except Exception as error:
            finish(error)
            raise
        else:
            finish(result)
        finally:
            self.is_updating = False
        return result

    @never_compiled
    def _meet(self, kind: type[Framework], owner: Any, loss: Any) -> Framework:
        framework = kind.of(owner)
        for listener in self._listeners:
            listener.framework_called(framework)
        self._scalers.after_scale(framework, loss)
        return framework

    @never_compiled
    def _begin_update(self, kind: type[Framework], owner: Any) -> Framework:
        for listener in self._listeners:
            listener.optimizer_called()
        return self._meet(kind, owner, None)  # only the last stage of a pipeline has scaled a loss

    @never_compiled
    def _finish_update(self, framework: Framework, scale: float, is_scaled: bool, result: Any) -> None:
        self.is_updating = False
        if not self._is_ours():  # `on_bad` has closed the recording
            return
        is_skipped = framework.has_skipped(result)
        if framework.is_enabled() or (is_scaled and is_skipped):
            framework.count_update(scale, is_skipped=is_skipped, has_raised=isinstance(result, Exception))
            for listener in self._listeners:
                listener.scale_used(scale, is_skipped=is_skipped)
        self._scalers.conclude_update(is_skipped=is_skipped, is_scaled=is_scaled)
