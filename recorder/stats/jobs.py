"""The table that tells a device's kernel of many tensors at once: a row of int64 words for each."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Final, NamedTuple

import torch

from recorder.stats.extents import Extent
from recorder.stats.patterns import BLOCK, PAIR_DISTANCE, Tables
from recorder.tracefile.schema import SAMPLES, sample_positions

DIMS: Final = 6
ADDRESS, FIRST_PART, PARTS, PART_BLOCKS, NUMEL, KIND, ITEMSIZE, IS_COMPLEX, ORDER, NDIM, SAMPLE = range(11)
SIZE: Final = SAMPLE + SAMPLES  # innermost first
STRIDE: Final = SIZE + DIMS
WIDTH: Final = STRIDE + DIMS

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, SIGNED, UNSIGNED, FIRST_BYTE_KIND = range(7)
# One-byte dtypes are looked up in a table, in this order.
BYTE_DTYPES: Final = tuple(
    getattr(torch, name)
    for name in "uint8 int8 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu".split()
)
KINDS: Final = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float64: FLOAT64,
    **dict.fromkeys((torch.int16, torch.int32, torch.int64), SIGNED),
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), UNSIGNED),
    **{dtype: FIRST_BYTE_KIND + place for place, dtype in enumerate(BYTE_DTYPES)},
    torch.bool: FIRST_BYTE_KIND,
}

# How the elements follow each other in memory. In runs, every 16 are adjacent and aligned.
ADJACENT, IN_RUNS, SCATTERED = range(3)
RUN_DIMS: Final = 4
_RUN: Final = 2 * PAIR_DISTANCE

# One program reads a part. Float32 sums of more blocks would round too much, and small tensors need enough parts.
_FEWEST_BLOCKS, _MOST_BLOCKS, _WANTED_PARTS = 4, 32, 512

_pack_place = struct.Struct("<2q").pack


class Job(NamedTuple):
    parts: int
    words: bytes  # from PARTS on


@lru_cache(maxsize=4096)
def job_for(extent: Extent) -> Job | None:
    """None for what is left to plain torch."""
    dtype, dims = extent.dtype.to_real(), extent.real_dims
    if dtype not in KINDS or len(dims) > DIMS or extent.is_conj or extent.is_neg:
        return None
    numel = extent.numel * (2 if extent.dtype.is_complex else 1)
    blocks = numel // BLOCK
    part_blocks = min(max(blocks // _WANTED_PARTS, _FEWEST_BLOCKS), _MOST_BLOCKS)
    parts = -(-blocks // part_blocks) + (numel % BLOCK > 0 or not blocks)  # an unfinished block is a part of its own
    samples = [_offset(position, dims) for position in sample_positions(numel)] if numel else [0] * SAMPLES
    sizes, strides = zip(*dims, *[(1, 0)] * (DIMS - len(dims)), strict=True)
    words = parts, part_blocks, numel, KINDS[dtype], dtype.itemsize, extent.dtype.is_complex, _order(dims, numel)
    return Job(parts, struct.pack(f"<{WIDTH - PARTS}q", *words, len(dims), *samples, *sizes, *strides))


def table_of(jobs: Sequence[tuple[int, Job]]) -> tuple[bytearray, int]:
    """The rows for these addresses and jobs, and how many parts they have in all."""
    table, parts = bytearray(), 0
    for address, job in jobs:
        table += _pack_place(address, parts) + job.words
        parts += job.parts
    return table, parts


def constants(tables: Tables) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The keys; the signs and then their opposites, so that an address can flip them; and the value of every byte."""
    every_byte = torch.arange(256, device="cpu").to(torch.uint8)
    byte_values = torch.stack([every_byte.view(dtype).double() for dtype in BYTE_DTYPES])
    return tables.keys.int(), torch.cat([tables.signs, -tables.signs]), byte_values


def _offset(position: int, dims: list[tuple[int, int]]) -> int:
    offset = 0
    for size, stride in dims:
        position, index = divmod(position, size)
        offset += index * stride
    return offset


def _order(dims: list[tuple[int, int]], numel: int) -> int:
    (run, step), *outer = dims
    if step == 1 and not outer:
        return ADJACENT
    span = sum(size * stride for size, stride in dims)
    is_aligned = step == 1 and run % _RUN == 0 and all(stride % 4 == 0 for _, stride in outer)
    return IN_RUNS if is_aligned and len(dims) <= RUN_DIMS and max(numel, span) < 2**31 else SCATTERED
