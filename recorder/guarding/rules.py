"""When an inf or a nan is harm. Stricter than the analyzer can be, since a false alarm here may end a healthy run."""

from collections.abc import Iterable
from typing import Any, NamedTuple

_LOWEST_LOSS_SCALE = 1e-4  # thirty skips in a row below GradScaler's default


class Counts(NamedTuple):
    nan: int = 0
    inf: int = 0

    @property
    def kind(self) -> str:
        return "nan" if self.nan else "inf" if self.inf else ""


def result_kind(name: str, numel: int, counts: Counts, *, ran_backward: bool) -> str:
    """Returned logits may hold a mask, and beside a loss that was trained on, a metric may be anything."""
    if name == "loss" and numel == 1:
        return counts.kind
    return "nan" if counts.nan and (name == "loss" or not ran_backward) else ""


def stored_kind(name: str, before: Counts, now: Counts, *, by_optimizer: bool) -> str:
    """For a parameter, a buffer or optimizer state. Programs write inf on purpose; optimizers and batch norm do not."""
    if now.nan > before.nan:
        return "nan"
    is_computed = by_optimizer or name.rpartition(".")[2] in ("running_mean", "running_var")
    return "inf" if is_computed and now.inf > before.inf else ""


def is_stuck(scalers: Iterable[Any]) -> bool:
    """Whether a scaler that has just skipped an update will never recover."""
    return any(scaler.get_scale() < _LOWEST_LOSS_SCALE for scaler in scalers)
