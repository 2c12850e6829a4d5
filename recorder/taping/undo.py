"""What tensors from outside the tape held before a taped call could write them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from recorder.internals.tensors import size_of
from recorder.monitor.copies import Copies


class UndoLog:
    def __init__(self, budget: int) -> None:
        self._room = budget
        self._kept: set[int] = set()  # the ids of tensors that `steps` hold
        self.steps: list[tuple[Sequence[torch.Tensor], Callable[[], object]]] = []

    def has_room_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        return sum(size_of(tensor) for tensor in tensors if id(tensor) not in self._kept) <= self._room

    def keep(self, tensors: Sequence[torch.Tensor]) -> None:
        """Those that fit, from the smallest."""
        chosen = []
        for tensor in sorted((tensor for tensor in tensors if id(tensor) not in self._kept), key=size_of):
            if self.spend(size_of(tensor)):
                self._kept.add(id(tensor))
                chosen.append(tensor)
        if chosen:
            self.steps.append((chosen, Copies(chosen).restore))

    def keep_attribute(self, tensor: torch.Tensor, name: str) -> None:
        """`data` or `requires_grad`."""
        self._room -= size_of(tensor) if name == "data" else 0
        self.steps.append(((tensor,), partial(setattr, tensor, name, getattr(tensor, name))))

    def spend(self, size: int) -> bool:
        """Takes the room for a copy, if it is there."""
        fits = size <= self._room
        self._room -= size * fits
        return fits
