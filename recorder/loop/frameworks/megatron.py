"""Megatron Core's optimizers."""

from typing import Any

import torch

from recorder.loop.framework import Framework

OPTIMIZER_PACKAGE = "megatron.core.optimizer"
SCHEDULES_MODULE = "megatron.core.pipeline_parallel.schedules"


class Megatron(Framework):
    def has_skipped(self, result: Any) -> bool:
        return isinstance(result, tuple) and result[0] is False

    def _scales(self, owner: Any) -> bool:
        return any(self._counting_parts(owner))

    def _scale_of(self, owner: Any) -> float | torch.Tensor:
        scale: torch.Tensor = owner.get_loss_scale()
        return scale

    def _counting_parts(self, owner: Any) -> list[Any]:
        return [getattr(part, "grad_scaler", None) for part in getattr(owner, "chained_optimizers", [owner])]


def main_gradient(leaf: torch.Tensor) -> torch.Tensor | None:
    """Where Megatron's DDP sums the gradient. It leaves `grad` empty, or unwritten."""
    gradient = getattr(leaf, "main_grad", None)
    return gradient if isinstance(gradient, torch.Tensor) else None


def main_parameter(leaf: torch.Tensor) -> object:
    """What the optimizer holds for it."""
    return getattr(leaf, "main_param", leaf)
