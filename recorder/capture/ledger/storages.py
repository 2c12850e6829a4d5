"""What the recorder knows of a piece of memory, and of each value that it has held. Neither holds a tensor."""

import weakref
from typing import Any

from recorder.capture.ledger.layouts import Layout
from recorder.stats import Measurement
from recorder.tracefile.schema import ValueFlag

WEIGHT = 1 << 29  # the `model_pass` of a weight; small enough for Python to compare quickly
_OUTSIDE, _REORDERED = int(ValueFlag.OUTSIDE), int(ValueFlag.REORDERED)

Geometry = tuple[int, int]  # the layout's string id, and the offset


class Value:
    __slots__ = ("flags", "index", "layout", "like", "measured", "measurement", "offset", "storage")

    def __init__(self, index: int, storage: "Storage", layout: Layout, offset: int, flags: int) -> None:
        self.index = index
        self.like = index  # the value that owns the summary
        self.storage = weakref.ref(storage)  # a cycle would leave every dead value to the garbage collector
        self.layout = layout
        self.offset = offset
        self.flags = flags
        self.measured = False  # whether it was tried
        self.measurement: Measurement | None = None

    @property
    def kinds(self) -> int:
        return self.measurement.kinds if self.measurement else 0

    @property
    def counts(self) -> tuple[int, int, int]:
        """Of nan, inf and -inf."""
        return self.measurement.counts if self.measurement else (0, 0, 0)

    def overlaps(self, other: "Value") -> bool:
        """For two values of one storage."""
        own, others = self.layout, other.layout
        ends = (self.offset + own.span) * own.itemsize, (other.offset + others.span) * others.itemsize
        return self.offset * own.itemsize < ends[1] and other.offset * others.itemsize < ends[0]

    def may_be(self, found: Measurement | None) -> bool:
        """False if a later look shows other elements."""
        if found is None or self.measurement is None:
            return True
        return found.agrees_with(self.measurement, ordered=not self.flags & _REORDERED)


class Storage:
    __slots__ = (
        "__weakref__",
        "earlier",
        "flags",
        "id",
        "model_pass",
        "names",
        "stamp",
        "trail",
        "trusted",
        "values",
        "version",
        "watcher",
    )

    def __init__(self, storage_id: int, stamp: int) -> None:
        self.id = storage_id
        self.version = 0
        self.flags = _OUTSIDE
        self.stamp = stamp  # the step in which `values` were declared
        self.values: dict[Geometry, Value] = {}
        self.earlier: dict[Geometry, Value] | None = None  # this version's values in an earlier step
        self.names: dict[Geometry, tuple[int, int]] | None = None  # string id and flags
        self.trusted = False  # a parameter or optimizer state, which is not measured again in each step
        self.watcher: Any = None
        self.model_pass = 0  # the latest forward pass whose weights its elements depend on, or WEIGHT
        self.trail: object = None  # what `Trails` knows of the infs and nans in it

    def note_write(self, flags: int) -> None:
        self.version += 1
        self.flags = flags
        self.values = {}
        self.earlier = None
        if flags & _OUTSIDE:
            self.trail = None

    def measured_earlier(self, geometry: Geometry) -> Value | None:
        earlier = self.earlier.get(geometry) if self.earlier else None
        return earlier if earlier and earlier.measurement and not earlier.flags & _REORDERED else None
