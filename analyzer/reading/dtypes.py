"""The limits of floating-point dtypes, without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max: float
    eps: float
    smallest_normal: float

    @property
    def smallest(self) -> float:
        """The smallest subnormal: half of it rounds to zero."""
        return self.smallest_normal * self.eps


_FLOAT32 = Limits(3.4028234663852886e38, 2.0**-23, 2.0**-126)
_FLOAT64 = Limits(1.7976931348623157e308, 2.0**-52, 2.0**-1022)
_FLOAT16 = Limits(65504.0, 2.0**-10, 2.0**-14)
FLOAT_LIMITS = {
    "float64": _FLOAT64,
    "float32": _FLOAT32,
    "float16": _FLOAT16,
    "bfloat16": Limits(3.3895313892515355e38, 2.0**-7, 2.0**-126),
    "float8_e5m2": Limits(57344.0, 2.0**-2, 2.0**-14),
    "float8_e5m2fnuz": Limits(57344.0, 2.0**-2, 2.0**-15),
    "float8_e4m3fn": Limits(448.0, 2.0**-3, 2.0**-6),
    "float8_e4m3fnuz": Limits(240.0, 2.0**-3, 2.0**-7),
    "complex32": _FLOAT16,
    "complex64": _FLOAT32,
    "complex128": _FLOAT64,
}
