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


def plain(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same elements in an ordinary dense tensor outside autograd, or None if they cannot be read."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return None
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if not has_memory(tensor):
        return None
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if not tensor.numel():
        return alias
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    # The lazy bits are applied by hand, because ops ignore them inside a dispatch handler.
    if tensor.is_conj():
        alias = alias.conj_physical()
    return alias.neg() if tensor.is_neg() else alias


def stored_elements(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements that a sparse tensor stores, flattened, and their distinct row-major positions."""
    entries = sparse.detach()
    entries = (entries if entries.layout == torch.sparse_coo else entries.to_sparse_coo()).coalesce()
    indices, values = entries._indices(), entries._values()
    starts = indices.new_zeros(indices.shape[1])
    for size, index in zip(entries.shape, indices, strict=False):
        starts = starts * size + index
    run = values.shape[1:].numel()
    return values.reshape(-1), (starts[:, None] * run + torch.arange(run, device=values.device)).reshape(-1)
