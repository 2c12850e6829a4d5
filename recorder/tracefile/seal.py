"""Turns a journal into the typed HDF5 tables of a sealed trace."""

import json
import os
import struct
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import IO, Any, Final

import zstandard

from recorder.tracefile import files, limits
from recorder.tracefile.datasets import SealedFile, parse_object, reading
from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import BLOCK_SIZE, SECTION_SIZES, SECTIONS, Frame, FrameKind, first_frame
from recorder.tracefile.layout import TABLES
from recorder.tracefile.limits import DamageError
from recorder.tracefile.scan import JournalScan, Step
from recorder.tracefile.schema import STEP_TABLES
from recorder.tracefile.tables import TableWriter, writing_tables
from recorder.tracefile.uninterrupted import run_uninterrupted

Progress = Callable[[int, int], None]  # bytes done, bytes in all

_STEP_ROW: Final = struct.Struct(f"<qB{len(STEP_TABLES)}q")
_ROW_SIZES: Final = {"header": 1} | {table: dtype.itemsize for table, dtype in TABLES.items()}


def seal(source: Path, target: Path | None = None, progress: Progress | None = None) -> None:
    """Write the journal at `source` as tables at `target`, by default in its place. A failure changes neither."""
    source = files.absolute(source)
    target = source if target is None else files.absolute(target)
    name = files.shown(source)
    with files.open_trace(source) as journal, reading(name):
        first = first_frame(journal)
        if first is None:
            SealedFile(journal, name).close()  # or it says what else the file is
            raise TraceError(f"{name} is already sealed")
        if target == source and files.is_being_recorded(journal):
            raise TraceError(f"{name} is still being recorded, and sealing it in place would cut the recording off")
        files.claim(journal)
        try:
            with files.replacing(target, os.fstat(journal.fileno()).st_mode) as output:
                seal_into(journal, first, output, name, progress)
                journal.close()  # Windows cannot replace an open file
        except OSError as error:
            message = f"cannot write {files.shown(target)}: {files.reason(error)}; the unsealed trace is still readable"
            raise TraceError(message) from error


def seal_into(journal: IO[bytes], first: Frame, output: FileIO, name: str, progress: Progress | None) -> None:
    limits.check_version(name, first.version)

    def work(checkpoint: Callable[[], None]) -> None:
        def report(done: int, total: int) -> None:
            checkpoint()
            if progress:
                progress(done, total)

        _write_tables(journal, first, output, report)

    run_uninterrupted(work)


def _write_tables(journal: IO[bytes], first: Frame, output: FileIO, progress: Progress) -> None:
    scan = JournalScan(journal, first)
    with writing_tables(output, first.version) as tables:
        copier = _Copier(journal, scan.size, tables, progress)
        for item in scan:
            if isinstance(item, Step):
                copier.copy_step(item)
            else:
                copier.copy_frame(item)
        if copier.header is None:
            raise DamageError("its header is lost" if scan.damage else "it is truncated inside its header")
        about = {"header": copier.header, "closed": scan.closed, "damage": scan.damage}
        tables.append("about", json.dumps(about).encode())
    progress(scan.size, scan.size)


class _Copier:
    """Unpacks frames into tables, a block at a time, since one frame may hold gigabytes of tensors."""

    def __init__(self, journal: IO[bytes], size: int, tables: TableWriter, progress: Progress) -> None:
        self.header: dict[str, Any] | None = None
        self._journal = journal
        self._size = size
        self._tables = tables
        self._progress = progress
        self._reported = 0
        self._decompressor = zstandard.ZstdDecompressor()
        self._table_bytes = self._tensor_bytes = 0

    def copy_step(self, step: Step) -> None:
        sizes = [self.copy_frame(part) for part in step.parts]
        counts = [sum(part[index] for part in sizes) // _ROW_SIZES[table] for index, table in enumerate(STEP_TABLES)]
        self._tables.append("steps", _STEP_ROW.pack(step.number, step.flags, *counts))

    def copy_frame(self, frame: Frame) -> tuple[int, ...]:
        """Returns the size of each section."""
        self._journal.seek(frame.start)
        read_size = max(1, min(frame.stored_size, BLOCK_SIZE))
        with self._decompressor.stream_reader(self._journal, read_size, closefd=False) as payload:
            sizes = self._read_sizes(frame, payload)
            if frame.kind == FrameKind.HEADER:
                if sizes[0] > limits.MAX_HEADER_BYTES:
                    raise DamageError(f"it declares a header of {sizes[0]:,} bytes, over the limit")
                self.header = parse_object(b"".join(_blocks(payload, sizes[0])))
            else:
                for table, size in zip(SECTIONS[frame.kind], sizes, strict=True):
                    for block in _blocks(payload, size):
                        self._tables.append(table, block)
        if frame.end > self._reported:
            self._reported = frame.end
            self._progress(frame.end, self._size)
        return sizes

    def _read_sizes(self, frame: Frame, payload: IO[bytes]) -> tuple[int, ...]:
        prefix = SECTION_SIZES[frame.kind]
        sizes = prefix.unpack(b"".join(_blocks(payload, prefix.size)))
        if prefix.size + sum(sizes) != frame.raw_size:
            raise DamageError(f"the sizes in the frame at byte {frame.offset:,} do not add up")
        for table, size in zip(SECTIONS[frame.kind], sizes, strict=True):
            if size % _ROW_SIZES[table]:
                raise DamageError(f"the frame at byte {frame.offset:,} holds part of a row of `{table}`")
            if table in limits.TENSOR_TABLES:
                self._tensor_bytes += size
            else:
                self._table_bytes += size
        limits.check_sizes(self._table_bytes, self._tensor_bytes, self._size)
        return sizes


def _blocks(payload: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        block = payload.read(min(size, BLOCK_SIZE))
        if not block:
            raise DamageError("a frame is shorter than it says")
        size -= len(block)
        yield block
