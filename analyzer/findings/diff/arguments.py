"""Compares the non-tensor arguments of paired ops."""

import math
from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np

from analyzer.findings.diff.answer import Change
from analyzer.findings.diff.block import Block
from analyzer.reading.arrays import Array, look_up, mapped, spread, starts_of, token
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import TensorArgument

# These choose a dtype, a place or which outputs to make, and leave the numbers alone.
_IGNORED = frozenset(
    {"dtype", "input_dtype", "out_dtype", "device", "layout", "memory_format", "pin_memory", "non_blocking"}
    | {"half_to_float", "output_mask", "generator", "out", "sparse", "sparse_grad"}
    | {"compute_log_sumexp", "return_debug_mask", "need_weights", "benchmark", "deterministic", "allow_tf32"}
)
# The same thing can be spelled in several ways in these, so they count only if the results differ.
_GEOMETRY = ("dim", "size", "shape", "stride", "padding", "dilation")
_DOUBLE_ROUNDING = 1e-15  # `d ** -0.5` against `1 / sqrt(d)`


class _AnyScalar(list[float]):
    def __getitem__(self, index: Any) -> Any:
        return 0.0


class Arguments:
    """The arguments and generator states of a block's ops."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._ids = block.rows.column("ops", "arguments")
        self._scalars = block.rows.column("scalars", "number")
        self._starts = starts_of(block.rows.column("ops", "scalars"))

    def of(self, op: int) -> dict[str, Any]:
        scalars = self._scalars[self._starts[op] : self._starts[op + 1]].tolist()
        return self._block.texts.arguments(int(self._ids[op]), scalars)

    @cached_property
    def hashes(self) -> Array:
        """Ops with equal hashes have equal arguments."""
        _, places = spread(np.diff(self._starts))
        sums = np.append(np.uint64(0), np.cumsum(token(self._scalars.view(np.uint64), places)))
        return token(mapped(self._ids, self._hash_of_text), np.diff(sums[self._starts]))

    def _hash_of_text(self, text: int) -> int:
        arguments = self._block.texts.arguments(text, _AnyScalar())
        return hash(repr([item for name, item in arguments.items() if name not in _IGNORED]))

    @cached_property
    def generators(self) -> Array:
        """For each op, a digest of the generator's state before it, or 0."""
        rows = self._block.rows
        digests = np.append(rows.column("generators", "digest"), np.uint64(0))
        ops = rows.reference("generators", "op", "ops")
        return np.asarray(digests[look_up(ops, np.arange(len(ops)), np.arange(self._block.op_count))])


def changes(a: dict[str, Any], b: dict[str, Any]) -> tuple[Change, ...]:
    shared = (name for name in a if name in b and name not in _IGNORED)
    return tuple(Change(name, a[name], b[name]) for name in shared if not _equal(a[name], b[name]))


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, TensorArgument) and isinstance(b, TensorArgument):
        return True
    if isinstance(a, float) and isinstance(b, float):
        same = math.isclose(a, b, rel_tol=_DOUBLE_ROUNDING) or (math.isnan(a) and math.isnan(b))
        return same or _is_narrowed(a, b) or _is_narrowed(b, a)
    return bool(a == b)


def _is_narrowed(given: float, passed: float) -> bool:
    """Some of torch's functions pass a number on as a float32. 1.0 is not that of 1.00000001, which was typed."""
    narrowed = np.float32(given)
    return passed == float(narrowed) and float(str(narrowed)) == given


def number_pairs(change: Change) -> list[tuple[float, float]]:
    """The numbers that differ, if the argument is a number or a list of them in both runs."""
    listed = isinstance(change.a, list) and isinstance(change.b, list)
    pairs = list(zip(change.a, change.b, strict=False)) if listed else [(change.a, change.b)]
    return [(a, b) for a, b in pairs if type(a) in (int, float) and type(b) in (int, float) and a != b]


def is_spelling(change: Change) -> bool:
    """Whether the change may mean nothing: an axis counted from the other end, a default written out."""
    optional = any(item is None or isinstance(item, TensorArgument) for item in (change.a, change.b))
    return optional or any(word in change.name for word in _GEOMETRY)


def follows_dtype(change: Change) -> bool:
    """Whether both numbers are the same limit, such as `finfo.min`, of their dtypes."""
    limits = list(zip(*map(astuple, FLOAT_LIMITS.values()), strict=True))
    pairs = number_pairs(change)
    return bool(pairs) and all(a * b > 0 and any({abs(a), abs(b)} <= set(one) for one in limits) for a, b in pairs)
