"""Summaries in plain torch, on any device with float64. For dense tensors nothing here waits for the device."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Final

import torch
from torch.nn.functional import pad

from recorder.stats import rows
from recorder.stats.patterns import BLOCK, block_choices, fold, tables_on
from recorder.tracefile.schema import PROJECTIONS, SAMPLES, sample_positions

# Elements per pass. This bounds the temporaries, which take about 60 bytes per element.
_CPU_PIECE: Final = 64 * BLOCK
_DEVICE_PIECE: Final = 2048 * BLOCK
_MOST_TOTALS: Final = 16  # many small tensors that outlive their pieces would keep freed memory from being reused
WORDS: Final = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CAN_BE_DENORMAL: Final = (torch.bfloat16, torch.float32, torch.float64)

_Totals = tuple[torch.Tensor, torch.Tensor]  # int64 [NAN to FINGERPRINT] and float64 [MIN to the last projection]
_Pieces = Callable[[], Iterable[tuple[torch.Tensor, torch.Tensor]]]  # flat values, and their distinct positions


def write_dense(tensor: torch.Tensor, row: torch.Tensor) -> None:
    """Fill `row` with the totals of a plain dense tensor."""
    if tensor.is_complex():
        parts = torch.view_as_real(tensor).reshape(-1, 2)
        write_dense(parts, row)
        row[: rows.FINGERPRINT].copy_(reduce(torch.add, map(_count_whole, parts.split(_piece_size(parts)))))
        return
    flat = tensor.view(WORDS[tensor.element_size()]).reshape(-1).view(tensor.dtype)
    numel = flat.numel()
    pieces = flat.split(_piece_size(flat)) if numel else ()
    scale = scale_for(flat)
    totals = [_dense_totals(piece, index * _piece_size(flat), scale) for index, piece in enumerate(pieces)]
    _write_totals(row, totals, numel, flat.element_size())
    if numel:
        samples = [_as_float64(flat[position]) for position in sample_positions(numel)]
        row.view(torch.float64)[rows.SAMPLE :].copy_(torch.stack(samples))


def write_scattered(pieces: _Pieces, dtype: torch.dtype, numel: int, row: torch.Tensor) -> None:
    """Fill `row` as for the dense CPU tensor that holds the pieces' values at their positions, and 0 elsewhere."""
    part = dtype.to_real()
    length = 2 * numel if dtype.is_complex else numel
    scale = scale_for(row.new_empty(0))
    if part == torch.float64 and (peaks := [float(_peak(values.view(part))) for values, _ in pieces()]):
        scale = scale_for(row.new_tensor([max(peaks)], dtype=part))
    totals: list[_Totals] = []
    absent, whole, samples = numel, row.new_zeros(rows.FINGERPRINT), row.new_zeros(SAMPLES, dtype=torch.float64)
    for values, positions in pieces():
        absent -= len(values)
        if dtype.is_complex:
            whole += _count_whole(torch.view_as_real(values))
            values, positions = values.view(part), torch.stack([2 * positions, 2 * positions + 1], dim=1).flatten()
        totals.append(_scattered_totals(values, positions, scale))
        if len(totals) > _MOST_TOTALS:
            totals = [_add_up(totals)]
        for index, position in enumerate(sample_positions(length)):
            if len(found := values[positions == position]):
                samples[index] = _as_float64(found)[0]
    _write_totals(row, totals, length, part.itemsize)
    reals = row.view(torch.float64)
    if dtype.is_complex:
        row[: rows.FINGERPRINT].copy_(whole)
    if numel:
        reals[rows.SAMPLE :].copy_(samples)
    if absent:
        row[rows.ZERO] += absent
        reals[rows.MIN].clamp_(max=0.0)
        reals[rows.MAX].clamp_(min=0.0)


def _count_whole(parts: torch.Tensor) -> torch.Tensor:
    """Count complex numbers [n, 2] whole, or a tensor with no imaginary part would seem to be all zeros."""
    nan = parts.isnan().any(-1)
    pos_inf = parts.isposinf().any(-1) & ~nan
    neg_inf = parts.isneginf().any(-1) & ~nan & ~pos_inf
    zero = (parts.view(WORDS[parts.element_size()]) << 1 == 0).all(-1)  # by bits, as denormals may be flushed
    return torch.stack([nan.sum(), pos_inf.sum(), neg_inf.sum(), zero.sum()])


def _piece_size(tensor: torch.Tensor) -> int:
    return _CPU_PIECE if tensor.is_cpu else _DEVICE_PIECE


def _as_float64(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.uint8) if values.dtype == torch.bool else values).double()


def scale_for(flat: torch.Tensor) -> torch.Tensor:
    """What to multiply the elements by, so that their squares can be summed in float64."""
    one = torch.ones((), dtype=torch.float64, device=flat.device)
    if flat.dtype != torch.float64 or not flat.numel():
        return one
    peak = torch.stack([_peak(piece) for piece in flat.split(_piece_size(flat))]).amax()
    return one.masked_fill(peak > rows.SAFE_PEAK, 1 / rows.RESCALE).masked_fill(peak < 1 / rows.SAFE_PEAK, rows.RESCALE)


def _peak(piece: torch.Tensor) -> torch.Tensor:
    return piece.nan_to_num(0.0, 0.0, 0.0).abs_().amax()


def _dense_totals(piece: torch.Tensor, start: int, scale: torch.Tensor) -> _Totals:
    counts, moments, words, scaled = _unweighted_totals(piece, scale)
    tables = tables_on(piece.device)
    width = min(len(piece), BLOCK)
    if padding := -len(piece) % width:
        words, scaled = pad(words, (0, padding)), pad(scaled, (0, padding))
    words, scaled = words.view(-1, width), scaled.view(-1, width)
    multipliers, windows, flips = block_choices(torch.arange(len(words), device=piece.device) + start // BLOCK)
    fingerprint = ((words * tables.keys[:width]).sum(1) * multipliers).sum()
    signs = tables.windows[:, :, :width][torch.arange(PROJECTIONS, device=piece.device)[:, None], windows]
    projections = (signs.mul_(scaled).sum(2) * flips).sum(1)
    return torch.stack([*counts, fingerprint]), torch.cat([moments, projections])


def _scattered_totals(piece: torch.Tensor, positions: torch.Tensor, scale: torch.Tensor) -> _Totals:
    counts, moments, words, scaled = _unweighted_totals(piece, scale)
    tables = tables_on(piece.device)
    multipliers, windows, flips = block_choices(positions // BLOCK)
    places = positions % BLOCK
    fingerprint = (words * tables.keys[places] * multipliers).sum()
    signs = tables.windows[torch.arange(PROJECTIONS, device=piece.device)[:, None], windows, places]
    return torch.stack([*counts, fingerprint]), torch.cat([moments, (signs * flips * scaled).sum(1)])


def _unweighted_totals(
    piece: torch.Tensor, scale: torch.Tensor
) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor, torch.Tensor]:
    """The four counts, the columns MIN to SQUARES, the words to fingerprint and the numbers to project."""
    values, bits = _as_float64(piece), 8 * piece.element_size()
    signed = piece.view(WORDS[piece.element_size()]).long()
    words = fold(signed) if bits == 64 else signed & (2**bits - 1)
    # By bits, since after `torch.set_flush_denormal(True)` a denormal compares equal to 0.
    zero = signed & (2 ** (bits - 1) - 1) == 0 if piece.dtype in _CAN_BE_DENORMAL else values == 0
    counts = [found.count_nonzero() for found in (values.isnan(), values.isposinf(), values.isneginf(), zero)]
    low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    scaled = values.nan_to_num(0.0, 0.0, 0.0).mul_(scale)
    return counts, torch.stack([low, high, scale, scaled.sum(), scaled.square().sum()]), words, scaled


def _add_up(totals: list[_Totals]) -> _Totals:
    integers, moments = (torch.stack(column) for column in zip(*totals, strict=True))
    bounds_and_scale = torch.stack([moments[:, 0].amin(), moments[:, 1].amax(), moments[0, 2]])
    return integers.sum(0), torch.cat([bounds_and_scale, moments[:, 3:].sum(0)])


def _write_totals(row: torch.Tensor, totals: list[_Totals], numel: int, itemsize: int) -> None:
    reals = row.view(torch.float64)
    if totals:
        integers, moments = _add_up(totals)
        row[: rows.NUMEL].copy_(integers)
        reals[rows.MIN : rows.SAMPLE].copy_(moments)
    else:
        row.zero_()
        reals[rows.MIN].fill_(math.inf)
        reals[rows.MAX].fill_(-math.inf)
        reals[rows.SCALE].fill_(1.0)
        reals[rows.SAMPLE :].fill_(math.nan)
    row[rows.NUMEL].fill_(numel)
    row[rows.FINITE].copy_(numel - row[: rows.ZERO].sum())
    row[rows.ITEMSIZE].fill_(itemsize)
