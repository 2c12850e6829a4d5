"""The columns of consecutive steps."""

import numpy as np

from analyzer.reading.arrays import Array
from analyzer.reading.trace import Trace


class Rows:
    """Reads the rows `first:stop` of a trace's step index as if they were one long step."""

    def __init__(self, trace: Trace, first: int, stop: int) -> None:
        self.trace = trace
        self.numbers = trace.step_numbers[first:stop]
        self.flags = trace.step_flags[first:stop]
        self._starts = {table: starts[first : stop + 1] for table, starts in trace.starts.items()}

    def column(self, table: str, name: str) -> Array:
        return self.trace.file.column(table, name, int(self._starts[table][0]), int(self._starts[table][-1]))

    def count(self, table: str) -> int:
        return int(self._starts[table][-1] - self._starts[table][0])

    def starts(self, table: str) -> Array:
        result: Array = (self._starts[table] - self._starts[table][0]).astype(np.int32)
        return result

    def steps(self, table: str) -> Array:
        """For each row, the place of its step."""
        return np.repeat(np.arange(len(self.numbers), dtype=np.int32), np.diff(self._starts[table]))

    def reference(self, table: str, name: str, target: str) -> Array:
        """A column of indices into a step's `target` table, made relative to the first step."""
        indices = self.column(table, name)
        shifts = np.repeat(self.starts(target)[:-1], np.diff(self._starts[table]))
        return np.where(indices < 0, -1, indices + shifts)
