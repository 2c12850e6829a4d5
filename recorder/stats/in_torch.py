"""Summaries in plain torch, on any device with float64. For dense tensors nothing here waits for the device."""

import math
from typing import Final

import torch
from torch.nn.functional import pad

from recorder.stats import rows
from recorder.stats.patterns import BLOCK, block_choices, fold, tables_on
from recorder.tracefile.schema import PROJECTIONS, sample_positions

# Elements per pass. This bounds the temporaries, which take about 60 bytes per element.
_CPU_PIECE: Final = 64 * BLOCK
_DEVICE_PIECE: Final = 2048 * BLOCK
WORDS: Final = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CAN_BE_DENORMAL: Final = (torch.bfloat16, torch.float32, torch.float64)

_Totals = tuple[torch.Tensor, torch.Tensor]  # int64 [NAN to FINGERPRINT] and float64 [MIN to the last projection]


def write_dense(tensor: torch.Tensor, row: torch.Tensor) -> None:
    """Fill `row` with the totals of a plain dense tensor."""
    if tensor.is_complex():
        write_dense(torch.view_as_real(tensor), row)
        _count_complex(tensor, 0, row)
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


def write_scattered(values: torch.Tensor, positions: torch.Tensor, numel: int, row: torch.Tensor) -> None:
    """Fill `row` as for the dense tensor that holds `values` at the distinct `positions` and 0 elsewhere."""
    if values.is_complex():
        places = torch.stack([2 * positions, 2 * positions + 1], dim=1)
        write_scattered(torch.view_as_real(values).reshape(-1), places.reshape(-1), 2 * numel, row)
        _count_complex(values, numel - len(values), row)
        return
    size = _piece_size(values)
    pieces = list(zip(values.split(size), positions.split(size), strict=True)) if len(values) else []
    scale = scale_for(values)
    totals = [_scattered_totals(piece, places, scale) for piece, places in pieces]
    _write_totals(row, totals, numel, values.element_size())
    reals = row.view(torch.float64)
    if len(values) < numel:
        row[rows.ZERO] += numel - len(values)
        reals[rows.MIN].clamp_(max=0.0)
        reals[rows.MAX].clamp_(min=0.0)
    for index, position in enumerate(sample_positions(numel) if numel else ()):
        found = _as_float64(values[positions == position])
        reals[rows.SAMPLE + index] = found[0] if len(found) else 0.0


def _count_complex(values: torch.Tensor, absent: int, row: torch.Tensor) -> None:
    """Count whole numbers, not their parts, or a tensor with no imaginary part would seem to be all zeros."""
    parts = torch.view_as_real(values)
    nan = parts.isnan().any(-1)
    pos_inf = parts.isposinf().any(-1) & ~nan
    neg_inf = parts.isneginf().any(-1) & ~nan & ~pos_inf
    zero = (parts == 0).all(-1)
    row[: rows.FINGERPRINT].copy_(torch.stack([nan.sum(), pos_inf.sum(), neg_inf.sum(), zero.sum() + absent]))


def _piece_size(tensor: torch.Tensor) -> int:
    return _CPU_PIECE if tensor.is_cpu else _DEVICE_PIECE


def _as_float64(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.uint8) if values.dtype == torch.bool else values).double()


def scale_for(flat: torch.Tensor) -> torch.Tensor:
    """What to multiply the elements by, so that their squares can be summed in float64."""
    one = torch.ones((), dtype=torch.float64, device=flat.device)
    if flat.dtype != torch.float64 or not flat.numel():
        return one
    peaks = [piece.nan_to_num(0.0, 0.0, 0.0).abs_().amax() for piece in flat.split(_piece_size(flat))]
    peak = torch.stack(peaks).amax()
    return one.masked_fill(peak > rows.SAFE_PEAK, 1 / rows.RESCALE).masked_fill(peak < 1 / rows.SAFE_PEAK, rows.RESCALE)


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


def _write_totals(row: torch.Tensor, totals: list[_Totals], numel: int, itemsize: int) -> None:
    reals = row.view(torch.float64)
    if totals:
        integers, moments = (torch.stack(column) for column in zip(*totals, strict=True))
        row[: rows.NUMEL].copy_(integers.sum(0))
        reals[rows.MIN : rows.SUM].copy_(torch.stack([moments[:, 0].amin(), moments[:, 1].amax(), moments[0, 2]]))
        reals[rows.SUM : rows.SAMPLE].copy_(moments[:, 3:].sum(0))
    else:
        row.zero_()
        reals[rows.MIN].fill_(math.inf)
        reals[rows.MAX].fill_(-math.inf)
        reals[rows.SCALE].fill_(1.0)
        reals[rows.SAMPLE :].fill_(math.nan)
    row[rows.NUMEL].fill_(numel)
    row[rows.FINITE].copy_(numel - row[: rows.ZERO].sum())
    row[rows.ITEMSIZE].fill_(itemsize)
