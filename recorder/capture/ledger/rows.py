"""The rows of the step being recorded, packed as the journal takes them."""

import struct
from collections.abc import Callable
from typing import Any

from recorder.options import Options
from recorder.tracefile.schema import STEP_TABLES, SUMMARY
from recorder.tracefile.strings import Strings, to_json

_STRUCT_CODES = {"u1": "B", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "f8": "d"}


def packer(table: str) -> Callable[..., bytes]:
    columns = STEP_TABLES[table]
    return struct.Struct("<" + "".join(_STRUCT_CODES[columns[name].str[1:]] for name in columns.names or ())).pack


_pack_note = packer("notes")
_pack_index = struct.Struct("<i").pack
_FIELDS: Any = SUMMARY.fields
_SAMPLES_START = _FIELDS["sample0"][1]
_NO_SAMPLES = struct.pack("<d", float("nan")) * ((SUMMARY.itemsize - _SAMPLES_START) // 8)


class Rows:
    """A row and its count change with no call between them, so that Ctrl-C cannot leave the tables out of step."""

    def __init__(self, strings: Strings, options: Options) -> None:
        self.strings = strings
        self.keeps_samples = options.keep_data
        self._is_wanted = options.records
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
        self.begin(options.first_step)

    def begin(self, step: int) -> None:
        self.renumber(step)
        self.op_count = 0
        self.value_count = 0
        self.node_count = 0

    def renumber(self, step: int) -> None:
        self.step, self.is_kept = step, self._is_wanted(step)

    def add_summary(self, value: int, packed: bytes) -> None:
        self.summaries += _pack_index(value) + (packed if self.keeps_samples else packed[:_SAMPLES_START] + _NO_SAMPLES)

    def add_note(self, kind: str, op: int, facts: dict[str, Any], data: bytes = b"") -> None:
        text = to_json(facts).encode()
        row = _pack_note(self.strings.id_of(kind), op, len(text), len(data))
        self.note_data += data
        self.note_text += text
        self.notes += row

    def add_scaler_note(self, scale: float, *, skipped: bool) -> None:
        self.add_note("scaler", self.op_count, {"scale": scale, "skipped": skipped})

    def take(self) -> dict[str, bytearray]:
        """The rows added since the last call."""
        buffers = vars(self)
        tables = {table: buffers[table] for table in STEP_TABLES if buffers[table]}
        buffers.update({table: bytearray() for table in tables})
        return tables
