"""The fixed weights behind fingerprints and projections. They are part of the trace format: see docs/summaries.md.

csrc/internal.h and csrc/kernel.c make the same numbers for the C kernel.
"""

from functools import cache
from typing import Final, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from recorder.tracefile.schema import PROJECTIONS

BLOCK: Final = 1024
PAIR_DISTANCE: Final = 8  # elements this far apart share an entry of the sign table, which halves the multiplications
WINDOWS: Final = 32  # each projection reads the sign table from one of this many places, chosen per block
SIGN_COUNT: Final = BLOCK // 2 + WINDOWS * PROJECTIONS * PAIR_DISTANCE
MIX_FIRST: Final = 0x9E3779B97F4A7C15 - 2**64
MIX_SECOND: Final = 0xD6E8FEB86659FD93 - 2**64
LOW_WORD: Final = 0xFFFFFFFF

Words = TypeVar("Words", torch.Tensor, NDArray[np.int64])


class Tables(NamedTuple):
    keys: torch.Tensor  # int64 [BLOCK]: odd 32-bit multipliers
    signs: torch.Tensor  # float32 [SIGN_COUNT]
    windows: torch.Tensor  # float64 [PROJECTIONS, WINDOWS, BLOCK]: `signs`, laid out for each choice of window


def fold(words: Words) -> Words:
    """Xor the high half of int64 words into the low half. It loses nothing."""
    return words ^ ((words >> 32) & LOW_WORD)


def mix(numbers: Words) -> Words:
    return fold(fold((numbers + 1) * MIX_FIRST) * MIX_SECOND)


def block_choices(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For block numbers [n]: the fingerprint's multipliers [n], and each projection's window and sign [4, n]."""
    hashes = mix(blocks)
    choices = hashes >> torch.arange(32, 64, 8, device=blocks.device)[:, None]
    return hashes | 1, choices & (WINDOWS - 1), 1 - 2 * ((choices >> 7) & 1)


@cache
def tables_on(device: torch.device) -> Tables:
    hashes = mix(torch.arange(SIGN_COUNT, device="cpu") + 2**32)
    signs = 1 - 2 * ((hashes >> 63) & 1)
    place = torch.arange(BLOCK, device="cpu")
    projection = torch.arange(PROJECTIONS, device="cpu")[:, None, None]
    starts = (torch.arange(WINDOWS, device="cpu")[:, None] * PROJECTIONS + projection) * PAIR_DISTANCE
    pair = place // (2 * PAIR_DISTANCE) * PAIR_DISTANCE + place % PAIR_DISTANCE
    subtracted = (projection % 2) * (place // PAIR_DISTANCE % 2)
    windows = signs[starts + pair] * (1 - 2 * subtracted)
    keys = hashes[:BLOCK] & LOW_WORD | 1
    return Tables(keys.to(device), signs.float().to(device), windows.double().to(device))
