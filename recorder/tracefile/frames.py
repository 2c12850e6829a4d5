"""The journal's frames: how one is packed, and how the sound ones are found again."""

import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import IO, Final, NamedTuple

from recorder.tracefile.schema import FORMAT_VERSION, RUN_TABLES, STEP_TABLES

MAGIC: Final = b"\x89NANFRM\n"
_FIELDS: Final = struct.Struct("<8sHHIQQQqIQQI")
_CRC: Final = struct.Struct("<I")
HEADER_SIZE: Final = _FIELDS.size + _CRC.size
BLOCK_SIZE: Final = 1 << 20
SEARCH_LIMIT: Final = 1 << 20  # a journal has a frame within this many bytes of its start
REPEAT: Final = 1  # flags the second copy of the header or of strings, whose loss would spoil every step


class FrameKind(IntEnum):
    HEADER = 0
    STRINGS = 1
    ROWS = 2
    COMMIT = 3
    NOTE = 4
    CLOSE = 5


# A payload is the size in bytes of each of its sections, then the sections.
SECTIONS: Final[dict[int, tuple[str, ...]]] = {
    FrameKind.HEADER: ("header",),
    FrameKind.STRINGS: ("strings", "string_text"),
    FrameKind.ROWS: tuple(STEP_TABLES),
    FrameKind.NOTE: tuple(RUN_TABLES),
}
SECTION_SIZES: Final = {kind: struct.Struct(f"<{len(names)}Q") for kind, names in SECTIONS.items()}


class Frame(NamedTuple):
    """A frame's header."""

    version: int
    kind: int
    flags: int
    journal: int
    offset: int
    sequence: int
    step: int
    part: int  # how many ROWS frames the step has had before this frame
    stored_size: int
    raw_size: int
    payload_crc: int

    @property
    def start(self) -> int:
        return self.offset + HEADER_SIZE

    @property
    def end(self) -> int:
        return self.start + self.stored_size


def pack_frame(
    kind: int, flags: int, journal: int, offset: int, sequence: int, step: int, part: int, stored: bytes, raw_size: int
) -> bytes:
    place = (journal, offset, sequence, step, part)
    fields = _FIELDS.pack(MAGIC, FORMAT_VERSION, kind, flags, *place, len(stored), raw_size, zlib.crc32(stored))
    return b"".join((fields, _CRC.pack(zlib.crc32(fields)), stored))


def _parse_header(data: bytes, offset: int, journal: int | None) -> Frame | None:
    if len(data) < HEADER_SIZE or not data.startswith(MAGIC):
        return None
    if zlib.crc32(data[: _FIELDS.size]) != _CRC.unpack_from(data, _FIELDS.size)[0]:
        return None
    frame = Frame(*_FIELDS.unpack_from(data)[1:])
    # These two reject another trace's frames: stale disk blocks, or a trace inside a saved tensor.
    return frame if frame.offset == offset and journal in (None, frame.journal) else None


def find_frame(file: IO[bytes], start: int, stop: int, journal: int | None = None) -> Frame | None:
    """The first sound frame header that lies between `start` and `stop`."""
    file.seek(start)
    if frame := _parse_header(file.read(min(HEADER_SIZE, stop - start)), start, journal):
        return frame
    for base in range(start, stop, BLOCK_SIZE):
        file.seek(base)
        block = file.read(min(BLOCK_SIZE + HEADER_SIZE, stop - base))
        index = -1
        while (index := block.find(MAGIC, index + 1)) >= 0:
            if frame := _parse_header(block[index : index + HEADER_SIZE], base + index, journal):
                return frame
    return None


def first_frame(file: IO[bytes]) -> Frame | None:
    """None unless the file holds a journal. Asks nothing of the HDF5 preamble, which may be the damaged part."""
    return find_frame(file, 0, SEARCH_LIMIT)


def stored_blocks(file: IO[bytes], frame: Frame) -> Iterator[bytes]:
    for base in range(frame.start, frame.end, BLOCK_SIZE):
        file.seek(base)
        yield file.read(min(BLOCK_SIZE, frame.end - base))


def payload_is_sound(file: IO[bytes], frame: Frame) -> bool:
    crc = 0
    for block in stored_blocks(file, frame):
        crc = zlib.crc32(block, crc)
    return crc == frame.payload_crc
