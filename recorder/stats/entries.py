"""Describes a sparse tensor of any layout in one way, without copying what it stores."""

import math
from typing import Final, NamedTuple

import torch

from recorder.stats import elements

_BY_ROWS: Final = (torch.sparse_csr, torch.sparse_bsr)
_IN_BLOCKS: Final = (torch.sparse_bsr, torch.sparse_bsc)


class Lines(NamedTuple):
    """The rows or columns of a compressed layout."""

    starts: torch.Tensor  # contiguous [batches, lines + 1]: the first entry of each line, within its batch
    step: int


class Entries(NamedTuple):
    """An entry is one stored element, dense slice or block. Steps are distances in the dense tensor's elements."""

    numel: int  # of the dense tensor
    values: torch.Tensor  # in row-major order, it holds the entries one after another
    indices: torch.Tensor  # [len(sizes), entries]
    sizes: tuple[int, ...]
    steps: tuple[int, ...]  # an entry begins at the sum of its indices times these, from the start of its line
    run: int  # how many of an entry's elements are adjacent in the dense tensor
    run_step: int  # from one row of a block to the next
    lines: Lines | None


def entries_of(sparse: torch.Tensor) -> Entries | None:
    """On the CPU, to which a device's are copied. None if they cannot be read."""
    sparse = sparse.detach()
    if sparse.layout == torch.sparse_coo:
        parts = [sparse._values(), sparse._indices()]
    elif sparse.layout in _BY_ROWS:
        parts = [sparse.values(), sparse.col_indices(), sparse.crow_indices()]
    else:
        parts = [sparse.values(), sparse.row_indices(), sparse.ccol_indices()]
    readable = [plain.cpu().view(part.shape) for part in parts if (plain := elements.plain(part)) is not None]
    if len(readable) < len(parts):
        return None
    return _coordinates(sparse, *readable) if sparse.layout == torch.sparse_coo else _compressed(sparse, *readable)


def _coordinates(sparse: torch.Tensor, values: torch.Tensor, indices: torch.Tensor) -> Entries:
    shape, ndim = tuple(sparse.shape), len(indices)
    if values.shape != (indices.shape[1], *shape[ndim:]):
        raise ValueError("a sparse tensor's values do not fit its shape")
    steps = tuple(math.prod(shape[dim + 1 :]) for dim in range(ndim))
    return Entries(math.prod(shape), values, indices, shape[:ndim], steps, math.prod(shape[ndim:]), 0, None)


def _compressed(sparse: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, starts: torch.Tensor) -> Entries:
    batch = tuple(starts.shape[:-1])
    rows, columns, *dense = sparse.shape[len(batch) :]
    block = tuple(values.shape[len(batch) + 1 :][:2]) if sparse.layout in _IN_BLOCKS else ()
    height, width = block or (1, 1)
    run, run_step = width * math.prod(dense), columns * math.prod(dense)
    down, across = (rows // height, height * run_step), (columns // width, run)
    (count, line_step), (size, step) = (down, across) if sparse.layout in _BY_ROWS else (across, down)
    fits = values.shape == (*batch, indices.shape[-1], *block, *dense) and indices.shape[:-1] == batch
    if not (fits and starts.shape == (*sparse.shape[: len(batch)], count + 1) and starts.dtype == indices.dtype):
        raise ValueError("a sparse tensor's values and indices do not fit its shape")
    lines = Lines(starts.contiguous().view(math.prod(batch), count + 1), line_step)
    return Entries(sparse.numel(), values, indices.flatten()[None], (size,), (step,), run, run_step, lines)
