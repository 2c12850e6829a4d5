"""Inductor's random numbers, which torch's eager kernels do not draw: Philox 4x32-10, counting through the elements."""

import math
from collections.abc import Sequence

import torch

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
_TO_UNIT_INTERVAL = 4.6566127342e-10
_ROUNDS = 10


def seeds(count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, [count], device=device)


def random(size: Sequence[int], seed: torch.Tensor, mode: str, **layout: object) -> torch.Tensor:
    """The CPU's kernels and Triton's differ in the width of the key, and in how they turn bits into floats."""
    is_cpu, key = seed.is_cpu, int(seed)
    words = _philox(torch.arange(math.prod(size), device=seed.device), key & _WORD, 0 if is_cpu else key >> 32 & _WORD)
    first, second = (_uniform(word, is_cpu).view(tuple(size)) for word in words[:2])
    if mode == "rand":
        return first
    radius, turn = (1 - first, 1 - second) if is_cpu else (first.clamp(min=1e-7), second)
    return ((-2 * radius.double().log()).sqrt() * (2 * math.pi * turn.double()).cos()).float()


def _uniform(word: torch.Tensor, is_cpu: bool) -> torch.Tensor:
    bits = word & (_WORD >> 1) if is_cpu else torch.minimum(word, _WORD - word)
    return bits.float() * _TO_UNIT_INTERVAL


def _philox(counter: torch.Tensor, *key: int) -> tuple[torch.Tensor, ...]:
    """Each word is held in an int64, whose products wrap as those of a uint64 do."""
    words = (counter, *[torch.zeros_like(counter)] * 3)
    for round_ in range(_ROUNDS):
        low_key, high_key = ((part + round_ * step) & _WORD for part, step in zip(key, _KEY_STEPS, strict=True))
        left, right = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        words = (
            (right >> 32 & _WORD) ^ words[1] ^ low_key,
            right & _WORD,
            (left >> 32 & _WORD) ^ words[3] ^ high_key,
            left & _WORD,
        )
    return words
