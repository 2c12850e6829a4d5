from collections.abc import Mapping

import torch

def bind(objects: Mapping[str, object], /) -> None:
    """Hands over the objects that csrc/twins.h lists. Functions not named here are twins of methods."""

def cpu_norm(tensor: torch.Tensor, /) -> float | None:
    """The norm of a plain, contiguous float32 tensor on the CPU; otherwise None."""
