"""Sparse tensors' summaries in plain torch, a piece at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Final

import torch

from recorder.stats import in_torch, rows
from recorder.stats.entries import Entries, Lines
from recorder.stats.patterns import mix
from recorder.stats.rows import Measurement

_PIECE: Final = 1 << 16  # elements
_LEAST_PER_PASS: Final = 1 << 20
_MOST_PASSES: Final = 32

_Piece = tuple[torch.Tensor, torch.Tensor]  # values, and the positions of their rows or of their elements


def measure(entries: Entries) -> Measurement:
    """Indices that do not fit the shape raise an error."""
    if entries.values.is_complex() and entries.numel >= 2**62:
        raise ValueError("the sparse tensor is too large")
    row = torch.empty((1, rows.WIDTH), dtype=torch.int64, device="cpu")
    pieces = partial(_elements, entries, _is_in_order(entries))
    in_torch.write_scattered(pieces, entries.values.dtype, entries.numel, row[0])
    return rows.finish(row.numpy())[0]


def _count_up(start: int, end: int) -> torch.Tensor:
    return torch.arange(start, end, device="cpu")


def _locate(entries: Entries, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the lines of some consecutive entries begin, and how far beyond that the entries do."""
    offsets, some = torch.zeros_like(numbers), entries.indices.narrow(1, int(numbers[0]), len(numbers))
    for size, step, indices in zip(entries.sizes, entries.steps, some, strict=True):
        if indices.min() < 0 or indices.max() >= size:
            raise IndexError("a sparse tensor's indices do not fit its shape")
        offsets += indices.long() * step
    return _line_positions(entries, entries.lines, numbers) if entries.lines else torch.zeros_like(numbers), offsets


def _line_positions(entries: Entries, lines: Lines, numbers: torch.Tensor) -> torch.Tensor:
    per_batch, batch_step = entries.indices.shape[1] // len(lines.starts), entries.numel // len(lines.starts)
    found = []
    for batch, some in enumerate(numbers.tensor_split(_batch_ends(numbers, per_batch)), int(numbers[0]) // per_batch):
        within = (some - batch * per_batch).to(lines.starts.dtype)
        line = torch.searchsorted(lines.starts[batch], within, right=True) - 1
        found.append(batch * batch_step + line * lines.step)
    return torch.cat(found)


def _batch_ends(numbers: torch.Tensor, per_batch: int) -> list[int]:
    return list(range(per_batch - int(numbers[0]) % per_batch, len(numbers), per_batch))


def _numbers(entries: Entries) -> Iterator[torch.Tensor]:
    count = entries.indices.shape[1] if entries.values.numel() else 0
    return (_count_up(start, min(start + _PIECE, count)) for start in range(0, count, _PIECE))


def _is_in_order(entries: Entries) -> bool:
    """If so, no two entries share a position."""
    if entries.lines and entries.values.numel():
        starts = entries.lines.starts
        ends_fit = (starts[:, 0] == 0) & (starts[:, -1] == entries.indices.shape[1] // len(starts))
        if not ends_fit.all() or (starts[:, 1:] < starts[:, :-1]).any():
            raise IndexError("a sparse tensor's indices do not fit its shape")
    for numbers in _numbers(entries):
        lines, offsets = _locate(entries, _count_up(max(int(numbers[0]) - 1, 0), int(numbers[-1]) + 1))
        if ((lines.diff() == 0) & (offsets.diff() <= 0)).any():
            return False
    return True


def _elements(entries: Entries, is_in_order: bool) -> Iterator[_Piece]:
    """Flat pieces of the dense tensor, among which no position comes twice."""
    size = entries.values.numel() // max(entries.indices.shape[1], 1)
    for first in range(0, size, _PIECE):
        columns = _count_up(first, min(first + _PIECE, size))
        offsets = columns // entries.run * entries.run_step + columns % entries.run
        at_once = _PIECE // len(columns)
        for values, positions in _stored(entries, columns) if is_in_order else _merged(entries, columns):
            for some, starts in zip(values.split(at_once), positions.split(at_once), strict=True):
                yield some.flatten(), (starts[:, None] + offsets).flatten()


def _share(entries: Entries, share: int, shares: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The numbers and positions of the entries whose positions fall to one share."""
    for numbers in _numbers(entries):
        positions = torch.add(*_locate(entries, numbers))
        chosen = (mix(positions) % shares == share).nonzero()[:, 0] if shares > 1 else slice(None)
        yield numbers[chosen], positions[chosen]


def _stored(entries: Entries, columns: torch.Tensor, share: int = 0, shares: int = 1) -> Iterator[_Piece]:
    size, at_once = entries.values.numel() // entries.indices.shape[1], _PIECE // len(columns)
    for numbers, positions in _share(entries, share, shares):
        for start in range(0, len(numbers), at_once):
            wanted = numbers[start : start + at_once, None] * size + columns
            yield _take(entries.values, wanted), positions[start : start + at_once]


def _take(values: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """By bits, since `take` lacks many dtypes."""
    word = in_torch.WORDS.get(values.element_size(), values.dtype)
    return values.view(word).take(wanted).view(values.dtype)


def _merged(entries: Entries, columns: torch.Tensor) -> Iterator[_Piece]:
    """Each pass adds up the entries of one share of the positions, in stored order, which `coalesce` does not keep."""
    shares = min(entries.indices.shape[1] * len(columns) // _LEAST_PER_PASS + 1, _MOST_PASSES)
    for share in range(shares):
        places = torch.cat([positions.unique() for _, positions in _share(entries, share, shares)]).unique()
        sums = entries.values.new_empty((len(places), len(columns)))
        is_begun = torch.zeros_like(places, dtype=torch.bool)
        for values, positions in _stored(entries, columns, share, shares):
            _add(values, torch.searchsorted(places, positions), sums, is_begun)
        if len(places):
            yield sums, places


def _add(values: torch.Tensor, slots: torch.Tensor, sums: torch.Tensor, is_begun: torch.Tensor) -> None:
    """A slot's first row is copied, since adding it to zero would change a -0."""
    ordered, order = slots.sort(stable=True)
    firsts = order[(ordered.diff(prepend=ordered[:1] - 1) > 0) & ~is_begun[ordered]]
    is_begun[slots] = True
    word = in_torch.WORDS.get(values.element_size(), values.dtype)
    sums.view(word)[slots[firsts]] = values.view(word)[firsts]
    is_later = torch.ones_like(slots, dtype=torch.bool).index_fill_(0, firsts, False)
    if is_later.any():
        part = values.dtype.to_real()  # a complex addition multiplies by 1, which makes nan of inf
        later = values.view(part)[is_later]
        targets = slots[is_later, None] * later.shape[1] + _count_up(0, later.shape[1])
        sums.view(part).view(-1).index_add_(0, targets.flatten(), later.flatten())
