"""Summaries that a device computes together and sends to the host, which need not wait for them."""

from collections.abc import Sequence

import torch

from recorder.stats import device_kernels, elements, in_torch, jobs, rows
from recorder.stats.extents import Elements
from recorder.stats.rows import Measurement


class Flight:
    """Queued on the current stream of the current device. The caller has disabled torch dispatch."""

    def __init__(self, batch: Sequence[Elements]) -> None:
        device, self._count = batch[0].extent.device, len(batch)
        kernel = None if device.type == "cpu" else device_kernels.kernel_for(device)
        placed, others = list[tuple[int, jobs.Job]](), list[int]()
        self._places: list[int] = []  # in the batch, for each row
        for place, (extent, memory, offset) in enumerate(batch):
            if (address := extent.address_in(memory, offset)) is None:
                continue
            if kernel and (job := jobs.job_for(extent)):
                placed.append((address, job))
                self._places.append(place)
            else:
                others.append(place)
        results = torch.empty((len(placed) + len(others), rows.WIDTH), dtype=torch.int64, device=device)
        if kernel and placed:
            device_kernels.run(kernel, placed, results)
        for place in others:
            if _write_in_torch(batch[place], results[len(self._places)]):
                self._places.append(place)
        self._rows, self.event = results, None
        if not results.is_cpu:
            self._rows = torch.zeros(results.shape, dtype=torch.int64, device="cpu", pin_memory=True)
            self._rows.copy_(results, non_blocking=True)
            self.event = torch.accelerator.current_stream(device.index).record_event()

    def has_landed(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def measurements(self) -> list[Measurement | None]:
        """None for what could not be read. It needs no device, and after one has failed it gives what had arrived."""
        found: list[Measurement | None] = [None] * self._count
        arrived = self._rows.numpy()[: len(self._places)]
        if arrived[:, rows.ITEMSIZE].all():
            for place, measurement in zip(self._places, rows.finish(arrived), strict=True):
                found[place] = measurement
        return found


def _write_in_torch(source: Elements, row: torch.Tensor) -> bool:
    tensor = source.tensor()
    try:
        if tensor is None or (dense := elements.plain(tensor)) is None:
            return False
        in_torch.write_dense(dense, row)
    except NotImplementedError:  # a dtype that only holds bits
        return False
    return True
