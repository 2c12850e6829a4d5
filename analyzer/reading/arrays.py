"""Small NumPy tools for joining and grouping rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
_DENSE_IDS = 1 << 22


class Groups:
    """The rows that hold each key, in order."""

    def __init__(self, keys: Array) -> None:
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def __getitem__(self, key: int) -> Array:
        wanted = self._keys.dtype.type(key)  # with any other type, NumPy would convert all the keys for each search
        return self._order[self._keys.searchsorted(wanted) : self._keys.searchsorted(wanted, "right")]


def token(*columns: Array) -> Array:
    """One 64-bit hash for each row."""
    hashed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashed += column.astype(np.uint64) + np.uint64(1)
        hashed *= np.uint64(0x9E3779B97F4A7C15)
        hashed ^= hashed >> np.uint64(29)
    return hashed


def factorize(ids: Array) -> tuple[list[int], Array]:
    """The distinct ids, and each row's place among them."""
    if len(ids) and ids.max() < _DENSE_IDS:
        present = np.zeros(int(ids.max()) + 1, bool)
        present[ids] = True
        return np.flatnonzero(present).tolist(), (np.cumsum(present, dtype=np.int32) - 1)[ids]
    distinct, places = np.unique(ids, return_inverse=True)
    return distinct.tolist(), places.astype(np.int32)


def mapped(ids: Array, function: Callable[[int], Any], dtype: DTypeLike = np.int64) -> Array:
    """`function` of each id, called once for each distinct one."""
    distinct, places = factorize(ids)
    result: Array = np.array([function(one) for one in distinct], dtype)[places]
    return result


def look_up(keys: Array, answers: Array, wanted: Array) -> Array:
    """The answer for each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1, np.int32)
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[found] == wanted, answers[found], -1).astype(np.int32)


def starts_of(counts: Array) -> Array:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]).astype(np.int32)


def spread(counts: Array) -> tuple[Array, Array]:
    """For groups of these sizes laid end to end: each row's group, and its place in the group."""
    groups = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return groups, np.arange(len(groups), dtype=np.int32) - starts_of(counts)[groups]


def group_max(numbers: Array, starts: Array) -> Array:
    """The largest of each `numbers[starts[i]:starts[i + 1]]`, and 0 for an empty group."""
    largest = np.zeros(len(starts) - 1, numbers.dtype)
    filled = starts[1:] > starts[:-1]
    if len(numbers):
        largest[filled] = np.maximum.reduceat(numbers, starts[:-1][filled])
    return largest


def join_in_order(left: Array, right: Array) -> tuple[Array, Array]:
    """Pair the k-th row of a token with the k-th on the other side, for tokens that both hold equally often."""
    if len(left) == len(right) and (left == right).all():
        return np.arange(len(left)), np.arange(len(left))
    orders = np.argsort(left, kind="stable"), np.argsort(right, kind="stable")
    ours, theirs = left[orders[0]], right[orders[1]]
    own_start, start = np.searchsorted(ours, ours), np.searchsorted(theirs, ours)
    balanced = np.searchsorted(ours, ours, "right") - own_start == np.searchsorted(theirs, ours, "right") - start
    return orders[0][balanced], orders[1][(np.arange(len(ours)) - own_start + start)[balanced]]
