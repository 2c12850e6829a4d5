"""The rows of the step being recorded, packed as the journal takes them, and the strings that they refer to."""

import json
import math
import struct
from collections.abc import Callable
from typing import Any

from recorder.tracefile.schema import NO_TEXT, STEP_TABLES

_STRUCT_CODES = {"u1": "B", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "f8": "d"}
_MAX_REMEMBERED_STRINGS = 100_000


def packer(table: str) -> Callable[..., bytes]:
    columns = STEP_TABLES[table]
    return struct.Struct("<" + "".join(_STRUCT_CODES[columns[name].str[1:]] for name in columns.names or ())).pack


def to_json(facts: Any) -> str:
    return json.dumps(facts, separators=(",", ":"), default=str)


def json_number(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


class Strings:
    """Gives each text an id. Ids are never reused, but a text may get a second one in a very long run."""

    def __init__(self) -> None:
        self._ids = {"": NO_TEXT}
        self._names: dict[int, str] = {}
        self._last_id = NO_TEXT
        self._new: list[tuple[int, str]] = []

    def id_of(self, text: str) -> int:
        string_id = self._ids.get(text)
        if string_id is None:
            if len(self._ids) > _MAX_REMEMBERED_STRINGS:
                self._ids = {"": NO_TEXT}
            string_id = self._last_id = self._last_id + 1
            self._new.append((string_id, text))
            self._ids[text] = string_id
            if not text.startswith("{"):  # layouts and arguments are the only texts that a long run keeps adding
                self._names[string_id] = text
        return string_id

    def text_of(self, name_id: int) -> str:
        return self._names.get(name_id, "")

    def take_new(self) -> list[tuple[int, str]]:
        new, self._new = self._new, []
        return new


_pack_note = packer("notes")


class Rows:
    """A row and its count change with no call between them, so that Ctrl-C cannot leave the tables out of step."""

    def __init__(self, strings: Strings, step: int) -> None:
        self.strings = strings
        self.ops = bytearray()
        self.operands = bytearray()
        self.scalars = bytearray()
        self.values = bytearray()
        self.summaries = bytearray()
        self.generators = bytearray()
        self.nodes = bytearray()
        self.edges = bytearray()
        self.gradients = bytearray()
        self.marks = bytearray()
        self.notes = bytearray()
        self.note_text = bytearray()
        self.note_data = bytearray()
        self.begin(step)

    def begin(self, step: int) -> None:
        self.step = step
        self.op_count = 0
        self.value_count = 0
        self.node_count = 0

    def add_note(self, kind: str, op: int, facts: dict[str, Any], data: bytes = b"") -> None:
        text = to_json(facts).encode()
        row = _pack_note(self.strings.id_of(kind), op, len(text), len(data))
        self.note_data += data
        self.note_text += text
        self.notes += row

    def take(self) -> dict[str, bytearray]:
        """The rows added since the last call."""
        buffers = vars(self)
        tables = {table: buffers[table] for table in STEP_TABLES if buffers[table]}
        buffers.update({table: bytearray() for table in tables})
        return tables
