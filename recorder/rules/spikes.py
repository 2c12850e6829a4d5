"""The one definition of a spike: a step whose gradient is far larger than any of late. It is never harm."""

import math
from collections import deque

# On 49,000 healthy steps of 18 small runs the worst ratio was 2.8. Rules on the loss or on medians raised false alarms.
_FACTOR = 5.0
_WINDOW = 200
_WARM_UP = 100


class Spikes:
    def __init__(self) -> None:
        self._norms: deque[float] = deque(maxlen=_WINDOW)

    def add(self, norm: float) -> float | None:
        """Takes a step's gradient norm from before clipping. For a spike, returns the largest ordinary one of late."""
        if not math.isfinite(norm):
            return None
        usual = max(self._norms) if len(self._norms) >= _WARM_UP else 0.0
        if 0 < _FACTOR * usual < norm:
            self._norms.append(2 * usual)  # a spike must not hide the next, and a lasting rise must become ordinary
            return usual
        self._norms.append(norm)
        return None
