"""Keeps random number generators as they are, and puts them back."""

import ctypes
import random
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

Restore = Callable[[], object]
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

_MT19937_BYTES = 4 * 624 + 4  # its key and its position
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
    return [_keep_python(), _keep_numpy(), *keep_torch_generators()]


def keep_global_generators_quickly() -> list[Restore]:
    """NumPy's state is slow to read, so it is read again only when its bytes have changed.

    That misses the one normal number that NumPy holds back, so this serves to repeat a call and not to undo one.
    """
    source = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(source) is not np.random.MT19937:
        return keep_global_generators()
    numpy = _keep_numpy_at(ctypes.string_at(source.ctypes.state_address, _MT19937_BYTES))
    return [_keep_python(), numpy, *keep_torch_generators()]


def _keep_python() -> Restore:
    return partial(random.setstate, random.getstate())


def _keep_numpy() -> Restore:
    return partial(np.random.set_state, np.random.get_state(legacy=False))


@lru_cache(1)
def _keep_numpy_at(state_bytes: bytes) -> Restore:
    return _keep_numpy()
