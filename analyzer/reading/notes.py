"""A trace's irregular facts, each a JSON object with optional bytes. docs/trace-format.md lists the kinds."""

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
        self._rows_of_kind = {name: np.flatnonzero(np.isin(kinds, own)).tolist() for name, own in ids.items()}
        self._by_op: dict[str, dict[int, list[int]]] = {}
        self._by_key: dict[tuple[str, str], dict[int, list[Note]]] = {}

    def find(self, kind: str, op: int | None = None) -> list[Note]:
        rows = self._rows_of_kind.get(kind, [])
        if op is not None and kind not in self._by_op:
            by_op = self._by_op[kind] = {}
            for row in rows:
                by_op.setdefault(self._ops.item(row), []).append(row)
        return list(map(self._note, rows if op is None else self._by_op[kind].get(op, ())))

    def by_key(self, kind: str, key: str) -> dict[int, list[Note]]:
        if (kind, key) not in self._by_key:
            found = self._by_key[kind, key] = {}
            for note in self.find(kind):
                found.setdefault(note.facts[key], []).append(note)
        return self._by_key[kind, key]

    def _note(self, row: int) -> Note:
        text = self._file.column(f"{self._prefix}note_text", "byte", *self._text_starts[row : row + 2].tolist())
        start, stop = self._data_starts[row : row + 2].tolist()
        facts = json.loads(text.tobytes())
        return Note(int(self._ops[row]), facts, self._file, f"{self._prefix}note_data", (start, stop))
