"""Compares tensors that both traces hold whole."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzer.findings.diff.answer import Elements
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.tolerance import GAIN, Tolerance
from analyzer.reading.arrays import Array
from analyzer.reading.model import Value
from analyzer.reading.saved import saved_array
from analyzer.reading.trace import Trace

Tensors = tuple[NDArray[Any], NDArray[Any]]


def saved_values(block: Block) -> Array:
    """For each value, whether its elements are in the trace."""
    rows = block.rows
    saved = np.zeros(len(block.source), bool)
    is_tensor = block.text_hashes(rows.column("notes", "kind")) == hash("tensor")
    for place in np.unique(rows.steps("notes")[is_tensor]).tolist():
        indices = [note.facts["value"] for note in rows.trace.step(rows.numbers[place]).notes("tensor")]
        saved[rows.starts("values")[place] + np.array(indices, int)] = True
    return saved


def load_both(traces: tuple[Trace, Trace], a: Value | None, b: Value | None) -> Tensors | None:
    if a is None or b is None or a.layout.numel != b.layout.numel or not a.layout.numel:
        return None
    ours, theirs = saved_array(traces[0].step(a.step), a), saved_array(traces[1].step(b.step), b)
    if ours is None or theirs is None or np.iscomplexobj(ours) or np.iscomplexobj(theirs):
        return None
    return ours.astype(np.float64), theirs.astype(np.float64).reshape(ours.shape)


def _gaps(ours: Array, theirs: Array) -> Array:
    equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(equal, 0.0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))


def compare_elements(tensors: Tensors) -> Elements:
    ours, theirs = tensors
    gaps = _gaps(ours, theirs)
    index = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return Elements(int(np.count_nonzero(gaps)), gaps.size, index, float(ours[index]), float(theirs[index]))


def exact_distance(tensors: Tensors, scale: float, tolerance: Tolerance) -> float:
    """The distance itself, raised so far that one wrong element among many does not hide in the mean."""
    gaps = _gaps(*tensors)
    if np.isinf(gaps).any() or not scale:
        return float(gaps.max())
    sizes = np.nan_to_num(np.fmax(np.abs(tensors[0]), np.abs(tensors[1])), posinf=0.0)
    if tolerance.derived:
        worst = gaps.max() / sizes.max() / GAIN
    else:  # the user's bound holds for each element
        bounds = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * sizes
        worst = (gaps / np.maximum(bounds, 1e-300)).max() * tolerance.bound(0.0, np.asarray(scale))
    return min(float(max(np.sqrt(np.mean((gaps / scale) ** 2)), worst)), 2.0)
