"""A row of raw totals, as a device leaves it, and the last arithmetic that turns it into a summary on the host."""

import struct
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorder.stats.patterns import mix
from recorder.tracefile.schema import PROJECTIONS, SAMPLES, SUMMARY, Kind

_FIELDS: Any = SUMMARY.fields
_COUNTS = slice(0, _FIELDS["min"][1])
_FINGERPRINT = slice(_FIELDS["fingerprint"][1], _FIELDS["projection0"][1])
_unpack_counts = struct.Struct("<3q").unpack_from


class Measurement(NamedTuple):
    packed: bytes  # a row of schema.SUMMARY
    kinds: int  # bits of schema.Kind
    peak: float  # the largest finite magnitude
    floor: float  # the distance from 0 to [min, max]

    @property
    def summary(self) -> Any:
        return np.frombuffer(self.packed, SUMMARY)[0]

    @property
    def counts(self) -> tuple[int, int, int]:
        """Of nan, inf and -inf."""
        return _unpack_counts(self.packed)

    def agrees_with(self, other: "Measurement", *, ordered: bool) -> bool:
        if ordered:
            return self.packed[_FINGERPRINT] == other.packed[_FINGERPRINT]
        return self.packed[_COUNTS] == other.packed[_COUNTS] and self.peak == other.peak


# A row is int64. From MIN on, its words hold the bits of float64 numbers.
NAN, POS_INF, NEG_INF, ZERO, FINGERPRINT, NUMEL, FINITE, ITEMSIZE = range(8)
MIN, MAX, SCALE, SUM, SQUARES, PROJECTION = range(8, 14)
SAMPLE: Final = PROJECTION + PROJECTIONS
WIDTH: Final = SAMPLE + SAMPLES

# Float64 elements beyond 2**±400 are multiplied by 2**∓600 before they are squared and summed.
SAFE_PEAK: Final = 2.0**400
RESCALE: Final = 2.0**600


def finish(rows: NDArray[np.int64]) -> list[Measurement]:
    """The measurements of rows [n, WIDTH]."""
    reals = rows.view(np.float64)
    summaries = np.empty(len(rows), SUMMARY)
    for name, column in (("nan", NAN), ("pos_inf", POS_INF), ("neg_inf", NEG_INF), ("zero", ZERO)):
        summaries[name] = rows[:, column]
    lengths = mix(~rows[:, NUMEL])
    summaries["fingerprint"] = (rows[:, FINGERPRINT] + lengths).view(np.uint64)
    with np.errstate(all="ignore"):
        for index in range(SAMPLES):
            samples = reals[:, SAMPLE + index]
            summaries[f"sample{index}"] = np.where(np.isnan(samples), np.nan, samples)
        peak, floor = _fill_moments(summaries, rows)
    kinds = (rows[:, :ZERO] > 0) @ np.array([Kind.NAN, Kind.POS_INF, Kind.NEG_INF])
    packed = summaries.view(f"V{SUMMARY.itemsize}").tolist()
    return list(map(Measurement, packed, kinds.tolist(), peak.tolist(), floor.tolist()))


def _fill_moments(
    summaries: NDArray[np.void], rows: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    reals = rows.view(np.float64)
    narrow, scale = rows[:, ITEMSIZE] < 8, reals[:, SCALE]
    finite = rows[:, FINITE]
    some = finite > 0
    low, high = reals[:, MIN] + 0.0, reals[:, MAX] + 0.0  # adding 0 turns -0 into 0
    peak = np.where(some, np.maximum(abs(low), abs(high)), 0.0)
    floor = np.where(some, np.maximum(np.maximum(low, -high), 0.0) + 0.0, 0.0)
    mean = np.clip(_shorten(reals[:, SUM] / finite / scale, narrow), low, high) + 0.0
    rms = np.clip(_shorten(np.sqrt(reals[:, SQUARES] / finite) / scale, narrow), floor, peak)
    for name, column in (("min", low), ("max", high), ("mean", mean), ("rms", rms)):
        summaries[name] = np.where(some, column, np.nan)
    for index in range(PROJECTIONS):
        projection = reals[:, PROJECTION + index] / np.maximum(rows[:, NUMEL], 1) / scale
        summaries[f"projection{index}"] = np.clip(_shorten(projection, narrow), -peak, peak) + 0.0
    return peak, floor


def _shorten(numbers: NDArray[np.float64], narrow: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Round to a 24-bit mantissa, keeping float64's range. The bits dropped are noise, and would not compress."""
    rounded = ((numbers.view(np.int64) + 2**28) & -(2**29)).view(np.float64)
    return np.where(narrow, rounded, numbers)
