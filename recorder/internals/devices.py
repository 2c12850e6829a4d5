"""Streams and memory of whichever accelerator torch has."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


def is_batched(device: torch.device) -> bool:
    """Whether it computes its own summaries. MPS cannot, since it has no float64."""
    if device.type in ("cpu", "meta", "mps"):
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def current_stream(device: torch.device) -> torch.Stream | None:
    """None for the CPU. It skips the public function's checks, since it is asked for every tensor."""
    return None if device.index is None else torch._C._accelerator_getStream(device.index)


def on_device(device: torch.device) -> AbstractContextManager[None]:
    return on_stream(current_stream(device))


def on_stream(stream: torch.Stream | None) -> AbstractContextManager[None]:
    """Makes the stream and its device the current ones."""
    if stream is None or stream == torch.accelerator.current_stream():
        return nullcontext()
    return _switched_to(stream)


@contextmanager
def _switched_to(stream: torch.Stream) -> Iterator[None]:
    before = torch.accelerator.current_stream(stream.device_index), torch.accelerator.current_stream()
    try:
        torch.accelerator.set_stream(stream)
        yield
    finally:
        for each in before:
            torch.accelerator.set_stream(each)


def spare_memory(device: torch.device) -> int:
    """The bytes that the run has never needed at once, those in the allocator's cache included. 0 if it is unknown."""
    backend = getattr(torch, device.type, None)
    if not all(hasattr(backend, name) for name in ("mem_get_info", "memory_stats")):
        return 0
    free, counts = backend.mem_get_info(device)[0], backend.memory_stats(device)  # type: ignore[union-attr]
    return max(int(free + counts["reserved_bytes.all.current"] - counts["allocated_bytes.all.peak"]), 0)


def is_dropped(memory: torch.UntypedStorage) -> bool:
    """Whether no tensor uses the storage any longer."""
    return bool(torch._C._storage_Use_Count(memory._cdata) == 1)
