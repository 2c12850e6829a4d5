"""Keeps a framework's own work off the tape and out of a replay, since nothing could put its state back."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch

from recorder.internals.late_import import WhenImported
from recorder.internals.patches import Patches, with_subclasses
from recorder.loop.frameworks import deepspeed, megatron

Hide = Callable[[Any, str], None]  # an owner's method, from the tape


def hide_when_imported(hide: Hide) -> list[WhenImported]:
    return [
        WhenImported(deepspeed.ENGINE_MODULE, partial(_hide_deepspeed, hide)),
        WhenImported(megatron.OPTIMIZER_PACKAGE, partial(_hide_megatron, hide)),
    ]


def _hide_deepspeed(hide: Hide, module: ModuleType) -> None:
    for name in ("_take_model_step", *deepspeed.GRADIENT_HANDLERS):
        hide(module.DeepSpeedEngine, name)


def _hide_megatron(hide: Hide, package: ModuleType) -> None:
    for kind in with_subclasses(package.optimizer.MegatronOptimizer):
        hide(kind, "step")


def bypass_deepspeed(patches: Patches) -> None:
    """For a replay. The engine's `forward` would have the backward pass prepare and reduce ZeRO's buckets."""
    if engine := getattr(sys.modules.get(deepspeed.ENGINE_MODULE), "DeepSpeedEngine", None):
        patches.apply(engine, "forward", _forward_alone)


def _forward_alone(engine: Any, *args: Any, **kwargs: Any) -> Any:
    with getattr(sys.modules[deepspeed.ENGINE_MODULE], "autocast_if_enabled", nullcontext)(engine):
        return engine.module(*args, **kwargs)


def why_unreplayable(parameter: torch.Tensor) -> str | None:
    if hasattr(parameter, "ds_id"):
        return "ZeRO stage 3 gathers its parameters, with state that a replay could not put back"
    if megatron.main_gradient(parameter) is not None:
        return "Megatron's DDP takes its gradients, with state that a replay could not put back"
    if hasattr(parameter, "_hp_mapping") and not hasattr(
        sys.modules.get("deepspeed.utils.torch"), "register_grad_hook"
    ):
        return "this release of DeepSpeed takes its gradients by hooks that a replay cannot leave out"
    return None
