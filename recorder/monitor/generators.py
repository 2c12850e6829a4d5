"""Keeps random number generators as they are, and puts them back."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

Restore = Callable[[], object]
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

_has_mps = cache(torch.backends.mps.is_available)


def keep_generator(generator: Any) -> Restore:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def keep_torch_generators() -> list[Restore]:
    kept = [keep_generator(torch.default_generator)]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            kept += map(keep_generator, backend.default_generators)
    if _has_mps():
        kept.append(partial(torch.mps.set_rng_state, torch.mps.get_rng_state()))
    return kept


def keep_global_generators() -> list[Restore]:
    python = partial(random.setstate, random.getstate())
    return [python, partial(np.random.set_state, np.random.get_state(legacy=False)), *keep_torch_generators()]
