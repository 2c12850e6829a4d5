"""Gets at the elements of the many kinds of tensor, some of which crash the process when read."""

import torch


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether every element of a strided tensor lies in allocated memory. Wrapper subclasses raise instead."""
    storage = tensor.untyped_storage()
    if storage.device.type == "meta":
        return False
    if not tensor.numel():
        return True
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return storage.data_ptr() != 0 and (tensor.storage_offset() + reach + 1) * tensor.element_size() <= storage.nbytes()


def stored(tensor: torch.Tensor) -> torch.Tensor | None:
    """Like `plain`, but never a copy: the lazy conjugate and negative bits are dropped, not applied."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return None
    if tensor._is_zerotensor() or not has_memory(tensor):
        return None
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if not tensor.numel():
        return alias
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def plain(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same elements in an ordinary dense tensor outside autograd, or None if they cannot be read."""
    if tensor._is_zerotensor() and not tensor.is_meta:
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if (alias := stored(tensor)) is None:
        return None
    # The lazy bits are applied by hand, because ops ignore them inside a dispatch handler.
    if tensor.is_conj():
        alias = alias.conj_physical()
    return alias.neg() if tensor.is_neg() else alias
