"""DeepSpeed's engine, with ZeRO at any stage."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from recorder.loop.framework import Framework

ENGINE_MODULE = "deepspeed.runtime.engine"
PIPELINE_MODULE = "deepspeed.runtime.pipe.engine"
GRADIENT_HANDLERS = ("allreduce_gradients", "_backward_epilogue")  # the engine's methods that follow a backward pass


class DeepSpeed(Framework):
    takes_gradients = True

    def has_skipped(self, result: Any) -> bool:
        return bool(getattr(getattr(self._owner(), "optimizer", None), "overflow", False))

    def _scales(self, owner: Any) -> bool:
        return bool(owner.fp16_enabled())

    def _scale_of(self, owner: Any) -> float | torch.Tensor:
        optimizer = owner.optimizer
        scale: float = getattr(optimizer, "loss_scale", None) or getattr(optimizer, "cur_scale", 1.0)
        return scale

    def _counting_parts(self, owner: Any) -> list[Any]:
        scalers = (getattr(owner.optimizer, name, None) for name in ("loss_scaler", "loss_scale_config"))
        return [owner, owner.optimizer, owner.lr_scheduler, *scalers]


def trained_by_engines(objects: Iterable[object]) -> list[torch.Tensor]:
    """An engine's optimizer holds only flat copies of them."""
    engine: Any = getattr(sys.modules.get(ENGINE_MODULE), "DeepSpeedEngine", None)
    engines: list[Any] = [item for item in objects if issubclass(type(item), engine)] if engine else []
    return [parameter for each in engines if vars(each).get("optimizer") for parameter in each.parameters()]


def is_deepspeeds(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")
