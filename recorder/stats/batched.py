"""Summaries that stay on the tensor's device until many of them are read back at once."""

import torch

from recorder.stats import cuda, elements, in_torch, rows
from recorder.stats.rows import Measurement

_fused = cuda.CheckedKernel()


def new_buffer(count: int, device: torch.device | str) -> torch.Tensor:
    """Room for `count` summaries. `buffer[index]` is a row for `measure_into`, and may be written again and again."""
    with torch._C._DisableTorchDispatch(), torch._C._InferenceMode(False):
        return torch.empty((count, rows.WIDTH), dtype=torch.int64, device=device)


def measure_into(tensor: torch.Tensor, row: torch.Tensor) -> bool:
    """Queue the tensor's summary on the current stream, without waiting for the device.

    Only the first tensor of each dtype on a device waits, while tables are copied there and Triton is checked.
    False means that the row holds nothing: the tensor cannot be read, is on another device, or is sparse (`measure`
    serves those, and waits). The caller has disabled torch dispatch.
    """
    try:
        with torch._C.DisableTorchFunction():
            dense = elements.plain(tensor)
            if dense is None or dense.device != row.device:
                return False
            if not (dense.is_cuda and _fused.write(dense, row)):
                in_torch.write_dense(dense, row)
    except Exception:  # an exotic dtype, or no memory left for the temporaries
        return False
    return True


def read_back(buffer: torch.Tensor, count: int) -> list[Measurement]:
    """The first `count` rows, in one copy that waits for the current stream.

    The caller waits for any other stream that wrote a row. The entry of a row that was not written means nothing.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return rows.finish(buffer[:count].cpu().numpy())
