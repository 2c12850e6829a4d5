"""Where a dense tensor's elements lie in its storage. With that storage and an offset, it stands in for the tensor."""

import math
from functools import cached_property
from typing import NamedTuple

import torch


class Extent:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.device = tensor.dtype, tensor.device
        self.shape, self.strides = tuple(map(int, tensor.shape)), tensor.stride()
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()
        self.numel = math.prod(self.shape)
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        self.span = reach + 1 if self.numel else 0  # from its first element to its last
        self.itemsize = self.dtype.itemsize

    @cached_property
    def real_dims(self) -> list[tuple[int, int]]:
        """The size and stride of each dimension of its real numbers, innermost first, with neighbours merged."""
        dims = list(zip(self.shape, self.strides, strict=True))
        if self.dtype.is_complex:
            dims = [*((size, 2 * stride) for size, stride in dims), (2, 1)]
        merged: list[tuple[int, int]] = []
        for size, stride in reversed(dims):
            if merged and stride == math.prod(merged[-1]):
                merged[-1] = (merged[-1][0] * size, merged[-1][1])
            elif size > 1:
                merged.append((size, stride))
        return merged or [(1, 1)]

    def address_in(self, memory: torch.UntypedStorage, offset: int) -> int | None:
        """None if the elements are not there: a zero tensor has no memory, and FSDP frees a storage by resizing it."""
        address = memory.data_ptr()
        if self.numel and not (address and (offset + self.span) * self.itemsize <= memory.nbytes()):
            return None
        return address + offset * self.itemsize

    def new_tensor(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Elements(NamedTuple):
    """Unlike a tensor it keeps no graph alive, autograd does not count it as a user, and no op can reshape it."""

    extent: Extent
    memory: torch.UntypedStorage
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Elements":
        return cls(Extent(tensor), tensor.untyped_storage(), int(tensor.storage_offset()))

    def tensor(self) -> torch.Tensor | None:
        """The caller has disabled torch dispatch."""
        extent = self.extent
        if extent.address_in(self.memory, self.offset) is None:
            return None
        alias = torch.empty(0, dtype=extent.dtype, device=extent.device)
        alias.set_(self.memory, self.offset, extent.shape, extent.strides)
        torch._C._set_conj(alias, extent.is_conj)
        torch._C._set_neg(alias, extent.is_neg)
        return alias
