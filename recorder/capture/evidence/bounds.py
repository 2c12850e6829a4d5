"""Tells from its operands' summaries that an in-place op can make no inf or nan, so that nothing need be copied."""

import math

from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.storages import Value
from recorder.internals.operators import Growth

_TERMS = 3  # the most products that such an op adds up


class Bounds:
    def __init__(self) -> None:
        self._peaks: dict[Value, float] = {}  # what the results of such ops stay below, until their summaries arrive

    def clear(self) -> None:
        self._peaks.clear()

    def rules_out_harm(self, call: Call) -> bool:
        return call.operator.growth is Growth.NEVER or self._peaks_by_argument(call) is not None

    def note_results(self, call: Call) -> bool:
        """Returns whether they are finite. So an optimizer's next op needs no copies either."""
        if (peaks := self._peaks_by_argument(call)) is None:
            return False
        if call.operator.growth is Growth.PRODUCT:
            largest_scalar = max(map(abs, call.scalars), default=1.0)
            peak = _TERMS * math.prod(max(each, 1.0) for each in (*peaks.values(), largest_scalar, *_integers(call)))
            self._peaks.update(dict.fromkeys(call.outputs, peak))
        return True

    def _peaks_by_argument(self, call: Call) -> dict[str, float] | None:
        growth = call.operator.growth
        if growth is not Growth.PRODUCT and growth is not Growth.QUOTIENT:
            return None
        limit = call.inputs[call.form.written[0]].layout.safe_peak
        peaks = dict.fromkeys(call.form.names, 0.0)
        for name, value in zip(call.form.names, call.inputs, strict=True):
            found = value.measurement
            peak = self._peaks.get(value) if found is None else None if found.kinds else found.peak
            if peak is None or peak > limit or value.layout.safe_peak < limit:
                return None
            if peak > peaks[name]:
                peaks[name] = peak
        if not all(abs(scalar) <= limit for scalar in call.scalars):
            return None
        return peaks if growth is Growth.PRODUCT or _smallest_divisor(call) * limit >= 1 else None


def _integers(call: Call) -> list[int]:
    return [abs(each) for each in call.form.arguments.values() if isinstance(each, int)]


def _smallest_divisor(call: Call) -> float:
    divisors = [call.inputs[place] for place in call.form.divisors]
    if divisors:
        return min(value.measurement.floor if value.measurement else 0.0 for value in divisors)
    if isinstance(epsilon := call.form.arguments.get("eps"), dict):  # a fused optimizer adds it to a root
        return float(call.scalars[epsilon["scalar"]])
    if call.scalars:
        return min(map(abs, call.scalars))
    return abs(float(call.form.arguments.get("other") or 0))
