"""A trace's irregular facts, each a JSON object with optional bytes.

Notes of a step (`op` is the op's index, or for the last four how many ops had run):
    witness    output, kind, index, count, result, operands: [{input, number} | {input, slice}]
    tensor     value, form ("span": the storage from first to last element; "packed": row-major); data: its bytes
    generator  data: the generator's state before the op
    map        value; data: for nan, inf and -inf in turn, a packed bit per element
    route      data: int64 rows of (output position, input, input position) for moved non-finite elements
    collective group, ranks, sequence: the first and the last are the same on all of those ranks
    update     optimizer, type, groups: [{lr, ...}]
    scaler     scale, skipped
    name       name, value, requires_grad, leaf, sequence and slot of its grad_fn
    result     number: the step returned a Python number

Notes of the run: setup; source (file, first_line; data: UTF-8 text); gap (message); remark (message);
exception (type, message, step, stack).

Non-finite numbers are the strings "nan", "inf" and "-inf", which `float` reads.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recorder.tracefile.reader import TraceFile


@dataclass(frozen=True)
class Note:
    op: int
    facts: dict[str, Any]
    _file: TraceFile = field(repr=False)
    _data_table: str = field(repr=False)
    _data_span: tuple[int, int] = field(repr=False)

    def data(self) -> bytes:
        return self._file.column(self._data_table, "byte", *self._data_span).tobytes()


class Notes:
    def __init__(self, file: TraceFile, prefix: str, rows: tuple[int, int], text_start: int, data_start: int) -> None:
        self._file = file
        self._prefix = prefix
        kinds, self._ops, text_sizes, data_sizes = (
            file.column(f"{prefix}notes", name, *rows) for name in ("kind", "op", "text_size", "data_size")
        )
        self._text_starts = text_start + np.concatenate([[0], np.cumsum(text_sizes, dtype=np.int64)])
        self._data_starts = data_start + np.concatenate([[0], np.cumsum(data_sizes, dtype=np.int64)])
        # A kind has several string ids in a very long run, and none if damage took its name.
        ids: defaultdict[str, list[int]] = defaultdict(list)
        for kind in np.unique(kinds).tolist():
            with suppress(KeyError):
                ids[file.text(kind)].append(kind)
        self._rows_of_kind = {name: np.flatnonzero(np.isin(kinds, own)) for name, own in ids.items()}
        self._by_value: dict[str, dict[int, Note]] = {}

    def find(self, kind: str, op: int | None = None) -> list[Note]:
        rows = self._rows_of_kind.get(kind, np.zeros(0, dtype=np.intp))
        if op is not None:
            rows = rows[self._ops[rows] == op]
        return [self._note(row) for row in rows.tolist()]

    def by_value(self, kind: str) -> dict[int, Note]:
        if kind not in self._by_value:
            self._by_value[kind] = {note.facts["value"]: note for note in self.find(kind)}
        return self._by_value[kind]

    def _note(self, row: int) -> Note:
        text = self._file.column(f"{self._prefix}note_text", "byte", *self._text_starts[row : row + 2].tolist())
        start, stop = self._data_starts[row : row + 2].tolist()
        facts = json.loads(text.tobytes())
        return Note(int(self._ops[row]), facts, self._file, f"{self._prefix}note_data", (start, stop))
