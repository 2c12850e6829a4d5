"""Awkward tensors, for hypothesis and for the backends that are too slow to be searched."""

import math
import os

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.recorder.stats.reference import DTYPES, WORDS

SIZES = [0, 1, 1, 2, 3, 4, 7, 8, 15, 16, 17, 33, 64, 100, 257, 1023, 1024, 1025, 5000, 16384, 16385, 70001]
FILLS = ["normal", "bits", "huge", "tiny", "denormal", "constant", "spiked", "ramp", "zeros"]

search = settings(
    max_examples=int(os.environ.get("NANANALYZE_TEST_EXAMPLES", "200")),
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)


def elements(dtype, count, fill, seed=0):
    if dtype.is_complex:
        return torch.view_as_complex(elements(dtype.to_real(), 2 * count, fill, seed).view(count, 2))
    random = np.random.default_rng(seed)
    if dtype == torch.bool:
        return torch.from_numpy(random.random(count + 1) < 0.3)[:count]
    if fill == "bits" or (not dtype.is_floating_point and fill != "normal"):
        return torch.from_numpy(random.integers(0, 256, 8 * count + 8, np.uint8)).view(dtype)[:count]
    if not dtype.is_floating_point:
        return torch.from_numpy(random.integers(0, 9, count)).to(dtype)
    limits, values = torch.finfo(dtype), random.uniform(-1, 1, count)
    if fill == "spiked" and count:
        spikes = [math.nan, math.inf, -math.inf, 0.0, -0.0, limits.max, limits.min, limits.tiny / 2]
        values[random.integers(0, count, 6)] = random.choice(spikes, 6)
    elif fill == "constant":
        values[:] = random.choice([0.1, -3.0, limits.max, math.inf, math.nan])
    elif fill == "ramp":
        values *= 2 ** np.linspace(*random.uniform(math.log2(limits.tiny), math.log2(limits.max), 2), count)
    else:
        values *= {"huge": limits.max, "tiny": limits.tiny**0.8, "denormal": limits.tiny, "zeros": 0}.get(fill, 1)
    return torch.from_numpy(values).to(dtype)


@st.composite
def tensors(draw, dtypes=(torch.float32,) * 4 + tuple(DTYPES)):
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        room = 80_000 // math.prod(size or 1 for size in shape)
        shape.append(draw(st.sampled_from([size for size in SIZES if size <= room])))
    strides, reach = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = draw(st.sampled_from([reach, reach, reach, reach, 2 * reach, reach + 1, 0, 1]))
        reach += strides[dim] * max(shape[dim] - 1, 0)
    offset = draw(st.integers(0, 3))
    dtype = draw(st.sampled_from(dtypes))
    memory = elements(dtype, offset + reach, draw(st.sampled_from(FILLS)), draw(st.integers(0, 2**16)))
    return memory.as_strided(shape, strides, offset)


def layouts(flat):
    """Views of 6,000 elements."""
    yield from (flat, flat[5], flat[:0], flat[3:20], flat[::3], flat.view(60, 100).t(), flat.view(60, 100)[:, 10:45])
    yield flat.view(4, 5, 15, 20).permute(0, 3, 1, 2)
    yield flat[:70, None].expand(70, 33)


def contiguous(tensor):
    return tensor.view(WORDS[tensor.element_size()]).contiguous().view(tensor.dtype)


def for_devices(device):
    for dtype in (*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2):
        yield elements(dtype, 1100, "bits").to(device).view(44, 25).t()
    yield from layouts(elements(torch.float32, 6000, "spiked").to(device))
    yield from (elements(torch.float64, 500, fill).to(device) for fill in FILLS)
    yield from (elements(torch.float32, 1030, fill).to(device) for fill in FILLS)
    yield elements(torch.float32, 9001, "normal").to(device) + 2
    yield elements(torch.float16, 720, "normal").to(device).view(2, 3, 4, 5, 6).permute(4, 3, 2, 1, 0)
    yield elements(torch.float16, 256, "normal").to(device).view([2] * 8).permute(*reversed(range(8)))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        flat = elements(dtype, 6 * 5 * 3 * 32 + 1, "normal").relu().to(device)
        yield from (flat, flat[1:], flat[:-1].view(6, 5, 3, 32).permute(2, 1, 0, 3), flat[:-1].view(30, 96)[:, 32:80])
    far_apart = torch.tensor([1e300, 0, 1e-300, 3], dtype=torch.float64).repeat_interleave(4096)
    yield from (far_apart.to(device), far_apart[4096 : 3 * 4096].to(device))  # parts with different scales


def complex_numbers(device):
    for dtype, fill in ((torch.float32, "spiked"), (torch.float64, "normal"), (torch.float32, "bits")):
        parts = elements(dtype, 2400, fill)
        parts[:50] = 0
        numbers = torch.view_as_complex(parts.view(30, 40, 2)).to(device)
        yield from (numbers, numbers.t(), numbers.conj())
