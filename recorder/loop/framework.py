"""What the recorder knows of one DeepSpeed engine or Megatron optimizer."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from recorder.internals.private import Unobserved

Kind = TypeVar("Kind", bound="Framework")
_known: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Framework(ABC):
    """It answers as a `GradScaler` does, also once its owner is gone."""

    takes_gradients = False  # out of `grad` during the backward pass, to where they cannot be read

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self._is_enabled = self._scales(owner)
        self._scale = 1.0
        self.fruitless_skips = 0.0  # in a row, after which the scale was no lower

    @classmethod
    def of(cls: type[Kind], owner: Any) -> Kind:
        known: Kind = _known.get(owner) or _known.setdefault(owner, cls(owner))
        return known

    def is_enabled(self) -> bool:
        return self._is_enabled

    def get_scale(self) -> float:
        if self._is_enabled and (owner := self._owner()) is not None:
            with Unobserved():
                self._scale = float(self._scale_of(owner))
        return self._scale

    def count_update(self, scale_before: float, *, is_skipped: bool, has_raised: bool) -> None:
        """DeepSpeed raises in place of a skip once it has no lower scale to try."""
        is_fruitless = is_skipped and self.get_scale() >= scale_before
        self.fruitless_skips = (math.inf if has_raised else self.fruitless_skips + 1) if is_fruitless else 0

    def keep(self) -> Callable[[], None]:
        """Returns what puts back its scale and its counts of steps. A tensor among them is replaced, never written."""
        tables = [vars(part) for part in (self, *self._counting_parts(self._owner())) if hasattr(part, "__dict__")]
        kept = [{key: item for key, item in table.items() if _is_count(key, item)} for table in tables]

        def restore() -> None:
            for table, counts in zip(tables, kept, strict=True):
                table.update(counts)

        return restore

    @abstractmethod
    def has_skipped(self, result: Any) -> bool:
        """`result` is what its update returned or raised."""

    @abstractmethod
    def _scales(self, owner: Any) -> bool: ...

    @abstractmethod
    def _scale_of(self, owner: Any) -> float | torch.Tensor: ...

    @abstractmethod
    def _counting_parts(self, owner: Any) -> list[Any]: ...


def _is_count(key: str, item: object) -> bool:
    return key == "_scale" or type(item) in (bool, int, float)
