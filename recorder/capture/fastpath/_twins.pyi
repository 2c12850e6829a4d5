from collections.abc import Mapping, Sequence

import torch

def bind(objects: Mapping[str, object], /) -> None:
    """Hands over the objects that csrc/twins.h lists. Functions not named here are twins of methods."""

def cpu_norms(tensors: Sequence[torch.Tensor], /) -> list[float | None]:
    """The norm of each plain, contiguous float32 tensor on the CPU, and None for any other."""

def still_hold(tables: list[dict[str, object]], members: list[object], /) -> bool:
    """Whether the tables' values, one table after the other, are these very objects."""
