"""What a tensor's summary says of its elements in any order. Unlike projections, these numbers add up over parts."""

from dataclasses import dataclass, fields

import numpy as np

from analyzer.reading.arrays import Array

_TINY = float(np.finfo(float).tiny)
_NORMALISED = 2e-3


@dataclass(frozen=True)
class Bags:
    """One row for each bag. The sums and ends are over the finite elements."""

    parts: Array  # how many tensors were poured together
    numel: Array
    finite: Array
    total: Array
    squares: Array
    low: Array
    high: Array

    def _columns(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]

    def __getitem__(self, rows: Array | slice) -> "Bags":
        return Bags(*(column[rows] for column in self._columns()))

    def __add__(self, other: "Bags") -> "Bags":
        """The rows of both."""
        return Bags(*map(np.concatenate, zip(self._columns(), other._columns(), strict=True)))

    def pooled(self, starts: Array | None = None) -> "Bags":
        """The rows from each of `starts` to the next, poured together; by default all of them."""
        at = np.zeros(1, int) if starts is None else starts
        return Bags(*(join.reduceat(column, at) for join, column in zip(_JOINS, self._columns(), strict=True)))

    def accumulated(self, groups: Array) -> "Bags":
        """Each row poured together with the earlier rows of its group. Groups are consecutive."""
        columns, reach = [column.copy() for column in self._columns()], 1
        while len(rows := reach + np.flatnonzero(groups[reach:] == groups[:-reach])):
            for join, column in zip(_JOINS, columns, strict=True):
                column[rows] = join(column[rows], column[rows - reach])
            reach *= 2
        return Bags(*columns)

    @property
    def rms(self) -> Array:
        return np.asarray(np.sqrt(self.squares / self.finite.clip(min=1)))

    @property
    def mean(self) -> Array:
        return np.asarray(self.total / self.finite.clip(min=1))

    @property
    def spread(self) -> Array:
        """The standard deviation over the rms."""
        return np.asarray(np.sqrt((1 - (self.mean / self.rms.clip(min=_TINY)) ** 2).clip(min=0)))

    @property
    def is_normalised(self) -> Array:
        """A norm fixes the mean and the rms, so a part that holds neither end could be anything."""
        return np.asarray(np.abs(self.rms - 1) < _NORMALISED)

    @property
    def rank(self) -> Array:
        """A number that is near for bags that agree, and seldom for others, even after a norm has fixed their rms."""
        return np.asarray(self.rms + 0.7 * self.mean + 0.6 * self.high - 0.4 * self.low)

    def distance(self, other: "Bags") -> Array:
        """Row by row. Like the distance between values, but blind to where the elements lie."""
        scale = np.maximum(self.rms, other.rms).clip(min=_TINY)
        peak = np.maximum.reduce([np.abs(end) for end in (self.low, self.high, other.low, other.high)]).clip(min=_TINY)
        middle = np.maximum(np.abs(self.rms - other.rms), np.abs(self.mean - other.mean)) / scale
        ends = np.maximum(np.abs(self.low - other.low), np.abs(self.high - other.high)) / peak
        comparable = (self.numel == other.numel) & (self.finite == other.finite) & np.isfinite(middle)
        return np.where(comparable, np.maximum(middle, ends), np.inf)


_JOINS = np.add, np.add, np.add, np.add, np.add, np.minimum, np.maximum
