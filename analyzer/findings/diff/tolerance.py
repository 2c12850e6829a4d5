"""How large a distance rounding explains. Every bound is relative to the values' rms, like the distance."""

from dataclasses import dataclass

import numpy as np

from analyzer.findings.diff.block import Block
from analyzer.findings.diff.operators import Trait
from analyzer.reading.arrays import Array
from analyzer.reading.dtypes import FLOAT_LIMITS
from recorder.rules.masks import SMALLEST_MASK

GAIN = 4.0  # covers the scatter of a distance that is estimated from four projections
GROSS = 0.05  # a rewrite's intermediate values differ by more than this; a changed constant may differ by less
FAR = 0.15  # results that are further apart are never close
FAR_FOR_GRADIENTS = 0.5  # in bfloat16 the flips of ReLUs and poolings alone move these by a fifth
ROUNDING_RMS = 0.4  # the rms error of one rounding, in units of eps, with a margin
HALF = FLOAT_LIMITS["float16"]
_SINGLE_EPS = FLOAT_LIMITS["float32"].eps
_MOST_GROWTH = 1e3


@dataclass(frozen=True)
class Tolerance:
    """With `rtol` or `atol`, values agree if rms(a - b) <= atol + rtol * rms; else the bound is derived."""

    rtol: float | None = None
    atol: float | None = None

    @property
    def derived(self) -> bool:
        return self.rtol is None and self.atol is None

    def bound(self, derived: Array | float, scale: Array) -> Array:
        """No bound admits an infinite distance, which stands for other shapes or other counts of inf and nan."""
        if not self.derived:
            derived = (self.rtol or 0.0) + (self.atol or 0.0) / np.maximum(scale, 1e-200)
        return np.asarray(np.minimum(derived, 2.0))


def rounding(eps: Array, scale: Array) -> Array:
    """What another order of the same arithmetic changes. Narrow dtypes are summed in float32 and rounded once."""
    subnormal = np.where(eps == HALF.eps, np.minimum(HALF.smallest / np.maximum(scale, 1e-200), 0.5), 0.0)
    return np.asarray(np.maximum(2 * eps, 64 * np.minimum(eps, _SINGLE_EPS)) + subnormal)


def own_rounding(eps: Array) -> Array:
    """What a few ops that amount to nothing change in a value."""
    return np.asarray(np.maximum(eps, 8 * np.minimum(eps, _SINGLE_EPS)))


def shrinkage(block: Block, ops: Array, scale: Array) -> Array:
    """How much smaller than its inputs an op's result is."""
    return np.asarray(np.clip(block.term_size[ops], scale, scale * 1e12) / np.maximum(scale, 1e-300)).clip(min=1)


def term_shares(block: Block, op: int) -> Array:
    """How much the relative error of each input counts: in a sum, that of a small term counts little."""
    sizes = block.values.rms(np.array(block.reads_of(op), int))
    adds = block.traits[op] & int(Trait.CANCELS) and 0 < sizes.max(initial=0) < SMALLEST_MASK
    return np.asarray(sizes / sizes.max()) if adds else np.ones(len(sizes))


def growth(block: Block, ops: Array, scale: Array, most: float = _MOST_GROWTH) -> Array:
    """The factor by which each op multiplies the relative error of its inputs; `scale` is its result's rms."""
    traits, size = block.traits[ops], block.term_size[ops]
    cancelled = np.where(traits & int(Trait.CANCELS), shrinkage(block, ops, scale).clip(max=most), 1.0)
    exponent = np.where(size < SMALLEST_MASK, size.clip(1.0, 30.0), 3.0)  # a mask hides how large the other scores are
    return np.where(traits & int(Trait.EXPONENTIAL), exponent, cancelled)
