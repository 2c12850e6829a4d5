"""Rebuilds a sealed trace that has bad chunks from the steps, strings and notes that they did not touch."""

import json
from collections.abc import Callable
from io import FileIO
from typing import Final

import numpy as np
from numpy.typing import NDArray

from recorder.tracefile import files
from recorder.tracefile.errors import TraceError
from recorder.tracefile.layout import TABLES
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.scan import LOST_NOTE, LOST_STRINGS
from recorder.tracefile.schema import STEP_TABLES, StepFlag
from recorder.tracefile.seal import Progress
from recorder.tracefile.tables import TableWriter, writing_tables
from recorder.tracefile.uninterrupted import run_uninterrupted

_BLOCK_BYTES: Final = 1 << 20

# A row of each of these tables owns the next rows of others. Its columns say how many.
_OWNED: Final = {
    "steps": {table: table for table in STEP_TABLES},
    "strings": {"string_text": "size"},
    "run_notes": {"run_note_text": "text_size", "run_note_data": "data_size"},
}


def salvage(trace: TraceFile, output: FileIO, progress: Progress | None = None) -> None:
    def work(checkpoint: Callable[[], None]) -> None:
        with writing_tables(output, trace.format) as tables:
            _Salvager(trace, tables, checkpoint, progress).copy_all()

    run_uninterrupted(work)


class _Salvager:
    def __init__(
        self, trace: TraceFile, tables: TableWriter, checkpoint: Callable[[], None], progress: Progress | None
    ) -> None:
        self._trace = trace
        self._tables = tables
        self._checkpoint = checkpoint
        self._progress = progress
        self._bad = list(trace.bad_chunks())
        self._copied = 0
        self._total = sum(trace.rows(table) * dtype.itemsize for table, dtype in TABLES.items())

    def copy_all(self) -> None:
        steps = self._read("steps", 0, self._trace.rows("steps"))
        lost = ~self._copy_owned("steps", steps)
        steps["flags"][lost] |= int(StepFlag.DAMAGED)
        for table in STEP_TABLES:
            steps[table][lost] = 0
        self._tables.append("steps", steps.tobytes())

        damage = [*self._trace.damage, *_lost_steps(steps["number"], lost)]
        for table, sentence in (("strings", LOST_STRINGS), ("run_notes", LOST_NOTE)):
            # Past a bad chunk of the owners, nothing says where a row's text begins.
            count = min((bad.start for bad in self._bad if bad.table == table), default=self._trace.rows(table))
            owners = self._read(table, 0, count)
            kept = owners[self._copy_owned(table, owners)]
            self._tables.append(table, kept.tobytes())
            if len(kept) < self._trace.rows(table) and sentence not in damage:
                damage.append(sentence)
        about = {"header": self._trace.header, "closed": self._trace.closed, "damage": damage}
        self._tables.append("about", json.dumps(about).encode())

    def _copy_owned(self, owner_table: str, owners: NDArray[np.void]) -> NDArray[np.bool_]:
        """Copy the rows of each owner that lost none, and say which owners those are."""
        bounds = {
            table: np.append(0, np.cumsum(owners[column], dtype=np.int64))
            for table, column in _OWNED[owner_table].items()
        }
        whole = np.ones(len(owners), bool)
        for bad in self._bad:
            if bad.table in bounds:
                whole &= np.maximum(bounds[bad.table][:-1], bad.start) >= np.minimum(bounds[bad.table][1:], bad.stop)
        for first, stop in _runs(whole):
            for table, rows in bounds.items():
                self._copy(table, int(rows[first]), int(rows[stop]))
        return whole

    def _copy(self, table: str, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self._trace.rows(table):
            raise TraceError(f"{files.shown(self._trace.path)} is damaged: it refers to rows that `{table}` lacks")
        block = _BLOCK_BYTES // TABLES[table].itemsize
        for first in range(start, stop, block):
            self._checkpoint()
            rows = self._read(table, first, min(first + block, stop))
            self._tables.append(table, rows.tobytes())
            self._copied += rows.nbytes
            if self._progress:
                self._progress(self._copied, self._total)

    def _read(self, table: str, start: int, stop: int) -> NDArray[np.void]:
        rows = np.empty(stop - start, TABLES[table])
        for name in rows.dtype.names or ():
            rows[name] = self._trace.column(table, name, start, stop)
        return rows


def _runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The start and stop of each unbroken run of true elements."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _lost_steps(numbers: NDArray[np.int64], lost: NDArray[np.bool_]) -> list[str]:
    spans = [(numbers[first], numbers[stop - 1]) for first, stop in _runs(lost)]
    return [f"step {first} is lost" if first == last else f"steps {first} to {last} are lost" for first, last in spans]
