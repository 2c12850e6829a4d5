"""Launches the Triton kernels on the current stream."""

from functools import lru_cache
from typing import Final

import torch
import triton.language as tl

from recorder.stats import in_torch, rows, triton_kernels
from recorder.stats.patterns import BLOCK, tables_on
from recorder.tracefile.schema import sample_positions

DIMS: Final = 4
MOST_PROGRAMS: Final = 1024
WARPS: Final = 8
_BLOCKS_PER_PROGRAM: Final = 16  # up to this many, one launch is faster than the two that a shared tensor needs
ELEMENT_TYPES: Final = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bool: tl.uint8,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}


def write_dense(tensor: torch.Tensor, row: torch.Tensor) -> None:
    """Fill `row` with the totals of a plain tensor that has elements."""
    words, numel = tensor.view(in_torch.WORDS[tensor.element_size()]), tensor.numel()
    layout = _layout(words.shape, words.stride())
    if layout is None:
        words, layout = words.contiguous(), (1,) * (2 * DIMS - 1)
    programs = min(-(-numel // (_BLOCKS_PER_PROGRAM * BLOCK)), MOST_PROGRAMS)
    parts = row if programs == 1 else row.new_empty((programs, rows.WIDTH))
    tables = tables_on(tensor.device)
    scale = in_torch.scale_for(tensor.reshape(-1)) if tensor.dtype == torch.float64 else None
    with torch.cuda.device_of(tensor):
        triton_kernels.read_part[(programs,)](
            *(words, parts, tables.keys, tables.signs, scale, numel, *sample_positions(numel), *layout),
            ELEMENT=ELEMENT_TYPES[tensor.dtype],
            STRIDED=not words.is_contiguous(),
            POSITION=tl.int32 if numel < 2**30 else tl.int64,
            num_warps=WARPS,
        )
        if programs > 1:
            triton_kernels.join_parts[(1,)](parts, row, programs, MOST=MOST_PROGRAMS, num_warps=WARPS)


@lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The last three sizes and all four strides, with neighbours merged. None if four dimensions are too few."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    if len(merged) > DIMS:
        return None
    sizes, steps = zip(*[(1, 0)] * (DIMS - len(merged)), *merged, strict=True)
    return (*sizes[1:], *steps)
