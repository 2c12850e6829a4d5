"""The device under test: a GPU where there is one, and the stand-in elsewhere."""

from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

if torch.cuda.is_available():
    DEVICE, gauges = "cuda", None
else:
    from tests.devices import standin

    DEVICE, gauges = standin.NAME, standin.gauges


class Cost(NamedTuple):
    launches: int  # kernels and copies
    waits: int


def device_events(action):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        action()
    return profiler.events()


def cost_of(action):
    if gauges is not None:
        launches, waits = gauges.launches, gauges.waits
        action()
        return Cost(gauges.launches - launches, gauges.waits - waits)
    names = [event.name for event in device_events(action) if event.name.startswith("cu")]
    launches = sum(any(word in name for word in ("Launch", "Memcpy", "Memset")) for name in names)
    return Cost(launches, sum(name in ("cudaStreamSynchronize", "cudaEventSynchronize") for name in names))
