"""The values of consecutive steps as columns, and the distance between two values."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from analyzer.findings.diff.bags import Bags
from analyzer.findings.diff.order import axes, frame
from analyzer.reading.arrays import Array, factorize, mapped, token
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Layout
from analyzer.reading.rows import Rows
from recorder.tracefile.schema import PROJECTIONS

_ROWS_AT_ONCE = 1 << 16
LEAST_DISTANCE = 1e-30  # stands for other bits that no statistic shows
_NO_LAYOUT = Layout("none", "none", (0,), None, 0)


class Values:
    """Each column ends with an entry for "no value", so that the index -1 needs no special case."""

    def __init__(self, rows: Rows, unwritten: Array) -> None:
        self._rows = rows
        self.unwritten = np.append(unwritten, False)
        self.flags = np.append(rows.column("values", "flags"), np.uint8(0))
        layout_ids, places = factorize(rows.column("values", "layout"))
        self.layouts = [*map(rows.trace.texts.layout, layout_ids), _NO_LAYOUT]
        self.layout = np.append(places, np.int32(len(layout_ids)))
        self.numel = self.by_layout(lambda layout: layout.numel, np.int64)
        self.eps = self.by_layout(lambda layout: getattr(FLOAT_LIMITS.get(layout.dtype), "eps", 0.0), np.float32)
        self._read_summaries(rows)

    def by_layout(self, fact: Callable[[Layout], float], dtype: type = np.int32) -> Array:
        result: Array = np.array([fact(layout) for layout in self.layouts]).astype(dtype)[self.layout]
        return result

    def _read_summaries(self, rows: Rows) -> None:
        owners = rows.reference("summaries", "value", "values")
        like = np.append(rows.reference("values", "like", "values"), -1)
        own = np.full(len(like), -1, np.int32)
        own[owners] = np.arange(len(owners))
        self.row = np.where(own < 0, own[like], own)
        self.row[self.unwritten] = -1
        self.owner = np.where(own < 0, like, np.arange(len(like))).astype(np.int32)  # of the summary

        summary = self._summary
        self._fingerprint, self._mean, self._rms = summary("fingerprint"), summary("mean"), summary("rms")
        self._projections = [summary(f"projection{index}") for index in range(PROJECTIONS)]
        nan, pos_inf, neg_inf = summary("nan"), summary("pos_inf"), summary("neg_inf")
        self._non_finite = np.where(nan | pos_inf | neg_inf, token(nan, pos_inf, neg_inf) | np.uint64(1), 0)

        self.dtype = self.by_layout(lambda layout: hash(layout.dtype))
        self.geometry = self.by_layout(lambda layout: hash((axes(layout), layout.device.partition(":")[0])))
        # A transposed view borrows projections that go by its source's order. Equal frames mean the same order.
        self.frame = self._frames(np.flatnonzero((own < 0) & (like >= 0)), like)

    def _frames(self, views: Array, like: Array) -> Array:
        def of(pair: int) -> int:
            view, base = divmod(pair, len(self.layouts))
            return frame(self.layouts[view], self.layouts[base])

        frames = np.zeros(len(like), np.int32)
        frames[views] = mapped(self.layout[views].astype(np.int64) * len(self.layouts) + self.layout[like[views]], of)
        return frames

    def _summary(self, name: str) -> Array:
        column = self._rows.column("summaries", name)
        return np.asarray(np.nan_to_num(np.append(column, column.dtype.type(0)), copy=False))

    @cached_property
    def shape(self) -> Array:
        """A hash of each value's shape."""
        return self.by_layout(lambda layout: hash(layout.shape))

    @cached_property
    def _ends_and_non_finite(self) -> tuple[Array, Array, Array]:
        counts = self._summary("nan") + self._summary("pos_inf") + self._summary("neg_inf")
        return self._summary("min"), self._summary("max"), counts.astype(np.int64)

    def bags(self, values: Array) -> Bags:
        rows, numel = self.row[values], self.numel[values]
        low, high, non_finite = (column[rows] for column in self._ends_and_non_finite)
        finite = numel - non_finite
        total, squares = self._mean[rows] * finite, self._rms[rows] ** 2 * finite
        return Bags(np.ones(len(rows), np.int32), numel, finite, total, squares, low, high)

    def rms(self, values: Array | int) -> Array:
        return np.asarray(self._rms[self.row[values]])

    def fingerprint(self, values: Array | int) -> Array:
        return np.asarray(self._fingerprint[self.row[values]])

    def non_finite(self, values: Array | int) -> Array:
        """A hash of the counts of nan, inf and -inf; 0 if there are none."""
        return np.asarray(self._non_finite[self.row[values]])

    def distance(self, ours: Array, other: "Values", theirs: Array, *, ordered: bool = True) -> Array:
        """Estimates rms(a - b) / max(rms(a), rms(b)).

        0 for equal bits or if either was not measured; inf for other sizes or other counts of inf and nan.
        """
        result = np.zeros(len(ours), np.float32)
        for start in range(0, len(ours), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            unequal = np.flatnonzero(self.unequal(ours[part], other, theirs[part]))
            left, right = ours[part][unequal], theirs[part][unequal]
            in_order = ordered & (self.frame[left] == other.frame[right])
            result[start + unequal] = self._estimate(left, other, right, in_order)
        return result

    def distance_as_measured(self, ours: Array, other: "Values", theirs: Array) -> Array:
        """That of the tensors whose summaries these borrow, before any transpose."""
        return self._estimate(ours, other, theirs, np.ones(len(ours), bool))

    def unequal(self, ours: Array, other: "Values", theirs: Array) -> Array:
        """Whether both were measured and their bits, in the order they were measured in, differ."""
        differ = self.fingerprint(ours) != other.fingerprint(theirs)
        differ |= (self.numel[ours] != other.numel[theirs]) | (self.dtype[ours] != other.dtype[theirs])
        result: Array = differ & (self.row[ours] >= 0) & (other.row[theirs] >= 0)
        return result

    def _estimate(self, ours: Array, other: "Values", theirs: Array, in_order: Array) -> Array:
        a, b, numel = self.row[ours], other.row[theirs], self.numel[ours]
        scale = np.maximum(np.maximum(self._rms[a], other._rms[b]), np.finfo(float).tiny)

        def gap(left: Array, right: Array) -> Array:
            return np.asarray(np.abs(left[a] / scale - right[b] / scale))

        # A projection on random signs has the variance rms(a - b)^2 / numel.
        moved = np.sqrt(sum(gap(*pair) ** 2 for pair in zip(self._projections, other._projections, strict=True)))
        moved = np.where(in_order, np.maximum(moved * np.sqrt(numel / PROJECTIONS), LEAST_DISTANCE), 0.0)
        distance = np.maximum(moved, np.maximum(gap(self._rms, other._rms), gap(self._mean, other._mean)))
        comparable = (numel == other.numel[theirs]) & (self._non_finite[a] == other._non_finite[b])
        return np.where(comparable, distance.clip(max=2.0), np.inf)
