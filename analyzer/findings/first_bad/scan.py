"""Scans whole stretches of steps with NumPy, so that only the few rows that matter become objects."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Value
from analyzer.reading.rows import Rows
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import NO_ROW, OperandFlag, ValueFlag

NAN, POS_INF, NEG_INF, LARGE = 1, 2, 4, 8  # the bits of `Kind`, and one for `--above`
INF = POS_INF | NEG_INF
KIND_NAMES = {NAN: "nan", POS_INF: "inf", NEG_INF: "-inf", LARGE: "large"}
_OPS_PER_STRETCH = 250_000


def kinds_of(value: Value, above: float | None) -> int:
    summary = value.summary
    if summary is None:
        return 0
    is_large = above is not None and summary.peak > above and value.dtype in FLOAT_LIMITS
    return bool(summary.nan) | bool(summary.pos_inf) << 1 | bool(summary.neg_inf) << 2 | is_large << 3


def each_kind(kinds: int) -> list[int]:
    return [kind for kind in KIND_NAMES if kind & kinds]


class Stretch(Rows):
    """Consecutive steps, and the bad kinds in them."""

    def __init__(self, trace: Trace, first: int, stop: int, above: float | None) -> None:
        super().__init__(trace, first, stop)
        self._above = above
        self.op_count = self.count("ops")

    def locate(self, table: str, rows: NDArray[Any]) -> list[tuple[int, int]]:
        """Each row's step number, and its index in that step."""
        starts = self.starts(table)
        steps = np.searchsorted(starts, rows, side="right") - 1
        return list(zip([self.numbers[step] for step in steps.tolist()], (rows - starts[steps]).tolist(), strict=True))

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        """For each value, and then one entry that answers for NO_ROW."""
        found = np.zeros(self.count("summaries"), dtype=np.uint8)
        for bit, name in enumerate(("nan", "pos_inf", "neg_inf")):
            found |= (self.column("summaries", name) > 0).astype(np.uint8) << bit
        if self._above is not None:
            low, high = self.column("summaries", "min"), self.column("summaries", "max")
            found |= ((low < -self._above) | (high > self._above)).astype(np.uint8) << 3
        kinds = np.zeros(self.count("values") + 1, dtype=np.uint8)
        if found.any():
            kinds[self.reference("summaries", "value", "values")] = found
            kinds[:-1] |= kinds[self.reference("values", "like", "values")]
        return kinds

    def bad_marks(self) -> list[tuple[int, int]]:
        if not self.kinds.any():
            return []
        return self.locate("marks", np.flatnonzero(self.kinds[self.reference("marks", "value", "values")]))

    def unmeasured_marks(self, roles: tuple[int, ...]) -> list[tuple[int, int]]:
        """The first mark of each role and layout whose value has no summary."""
        is_measured = np.zeros(self.count("values") + 1, dtype=bool)
        is_measured[self.reference("summaries", "value", "values")] = True
        values, marked_as = self.reference("marks", "value", "values"), self.column("marks", "role")
        rows = np.flatnonzero(~is_measured[values] & (values != NO_ROW) & np.isin(marked_as, roles))
        if not len(rows):
            return []
        rows = rows[~is_measured[self.reference("values", "like", "values")[values[rows]]]]
        sorts = np.stack(
            [marked_as[rows], *(self.column("values", name)[values[rows]] for name in ("layout", "flags"))]
        )
        return self.locate("marks", np.sort(rows[np.unique(sorts, axis=1, return_index=True)[1]]))

    def steps_with_notes(self, kind: str) -> list[int]:
        kinds = self.column("notes", "kind")
        wanted = [known for known in np.unique(kinds).tolist() if self.trace.texts.name(known) == kind]
        return sorted({step for step, _ in self.locate("notes", np.flatnonzero(np.isin(kinds, wanted)))})

    def sources(self, last_step: int) -> Iterator[tuple[int, int, bool, int]]:
        """For each call site that makes a bad kind, or is first to read one from outside: its first step and op,
        whether it only reads, and how often."""
        if not self.kinds.any():
            return
        inputs, outputs = self.column("ops", "inputs"), self.column("ops", "outputs")
        values = self.reference("operands", "value", "values")
        rows = np.flatnonzero(self.kinds[values])
        ends = np.cumsum(inputs + outputs, dtype=np.int64)
        ops, values, flags = (
            np.searchsorted(ends, rows, side="right"),
            values[rows],
            self.column("operands", "flags")[rows],
        )
        is_output = rows >= ends[ops] - outputs[ops]
        is_read, is_made = (
            ~is_output & (flags & int(OperandFlag.READ) != 0),
            is_output & (flags & int(OperandFlag.WRITTEN) != 0),
        )
        read, made = np.zeros(len(inputs), dtype=np.uint8), np.zeros(len(inputs), dtype=np.uint8)
        np.bitwise_or.at(read, ops[is_read], self.kinds[values[is_read]])
        np.bitwise_or.at(made, ops[is_made], self.kinds[values[is_made]])
        read |= np.where(read & INF, INF, 0).astype(np.uint8)  # a change of sign is no new source
        from_outside = is_read & (self.column("values", "flags")[values] & int(ValueFlag.OUTSIDE) != 0)
        first_reads = np.unique(self.column("values", "storage")[values[from_outside]], return_index=True)[1]
        end = self.starts("ops")[np.searchsorted(self.numbers, last_step, side="right")]
        for only_reads, found in (
            (False, np.flatnonzero(made & ~read)),
            (True, np.sort(ops[from_outside][first_reads])),
        ):
            found = found[found < end]
            for (step, op), count in self._by_site(found):
                yield step, op, only_reads, count

    def _by_site(self, ops: NDArray[Any]) -> Iterator[tuple[tuple[int, int], int]]:
        forward_stacks = np.append(self.column("nodes", "stack"), 0)[self.reference("ops", "node", "nodes")[ops]]
        sites = np.stack(
            [self.column("ops", "stack")[ops], self.column("ops", "operator")[ops], forward_stacks], axis=1
        )
        _, firsts, counts = np.unique(sites, axis=0, return_index=True, return_counts=True)
        return zip(self.locate("ops", ops[firsts]), counts.tolist(), strict=True)


def stretches(trace: Trace, above: float | None) -> Iterator[Stretch]:
    starts, first = trace.starts["ops"], 0
    while first < len(trace.step_numbers):
        stop = max(int(np.searchsorted(starts, starts[first] + _OPS_PER_STRETCH, side="right")) - 1, first + 1)
        yield Stretch(trace, first, stop, above)
        first = stop
