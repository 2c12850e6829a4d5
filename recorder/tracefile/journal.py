"""Writes the unsealed trace: a small HDF5 file that says what it is, then an append-only run of frames."""

import contextlib
import errno
import glob
import json
import os
import shutil
import struct
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, Final

import zstandard

from recorder.tracefile import files
from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import REPEAT, SECTION_SIZES, FrameKind, find_frame, pack_frame, stored_blocks
from recorder.tracefile.messages import warn
from recorder.tracefile.schema import NO_ROW, STEP_TABLES, StepFlag
from recorder.tracefile.tables import preamble

_LEVEL: Final = -1  # negative levels skip entropy coding, which sealing does later
_CHECK_SECONDS: Final = 1.0
_SYNC_SECONDS: Final = 30.0  # a killed process needs no fsync, but a lost machine does
_NOTE: Final = struct.Struct("<IiIQ")
_COMMITTED: Final = int(StepFlag.COMMITTED)


class JournalWriter:
    """Only the constructor raises. Later trouble with the disk warns once, sets `failed` and ends the writing.

    Do not seal after a failure: the path may no longer be this journal.
    """

    def __init__(self, path: str | os.PathLike[str], header: dict[str, Any], *, overwrite: bool = False) -> None:
        self.path = files.absolute(path)
        self.failed: OSError | None = None
        try:
            header_text = json.dumps(header).encode()
        except (TypeError, ValueError) as error:
            raise TraceError(f"the trace's header is not JSON: {files.reason(error)}") from error
        self._pid = os.getpid()
        self._journal = int.from_bytes(os.urandom(8), "little")
        self._lock = threading.RLock()
        self._compressor = zstandard.ZstdCompressor(level=_LEVEL)
        self._checked = self._synced = time.monotonic()

        opening = preamble()
        payload = self._compress(FrameKind.HEADER, [header_text])
        for sequence, flags in enumerate((0, REPEAT)):
            opening += pack_frame(FrameKind.HEADER, flags, self._journal, len(opening), sequence, 0, 0, *payload)
        self._file = files.create_trace(self.path, opening, overwrite=overwrite)
        # Size, frames, step and its parts change in one assignment, which Ctrl-C cannot split.
        self._position = (len(opening), sequence + 1, 0, 0)
        self._drafts: dict[int, int] = {}  # the sizes of their frames, by offset

    @property
    def size(self) -> int:
        return self._position[0]

    def move(self, path: Path, header: dict[str, Any], *, overwrite: bool) -> None:
        """Gives the journal another path and header. Of a journal's headers, the last counts."""
        with self._lock:
            if self._file.closed or os.getpid() != self._pid:
                return
            for flags in (0, REPEAT):
                self._append(FrameKind.HEADER, [json.dumps(header).encode()], None, flags)
            self.follow_move()
            try:
                if (path := files.absolute(path)) != self.path:
                    earlier = files.move_aside(path)
                    self.path = self.path.rename(path)
                    if earlier and overwrite:
                        earlier.unlink()
            except (OSError, TraceError) as error:
                warn(f"cannot move {files.shown(self.path)} to {files.shown(path)}: {files.reason(error)}")

    def write_strings(self, entries: Sequence[tuple[int, str]]) -> None:
        if entries:
            texts = [text.encode("utf-8", "surrogatepass") for _, text in entries]
            rows = [struct.pack("<II", entry[0], len(text)) for entry, text in zip(entries, texts, strict=True)]
            for flags in (0, REPEAT):
                self._append(FrameKind.STRINGS, [b"".join(rows), b"".join(texts)], None, flags)

    def write_rows(self, step: int, tables: Mapping[str, bytes | bytearray]) -> None:
        """Add a part to a step: packed rows of any of STEP_TABLES. A crash keeps a part whole or not at all."""
        self._append(FrameKind.ROWS, [tables.get(name, b"") for name in STEP_TABLES], step)

    def commit(self, step: int, flags: int) -> None:
        self._append(FrameKind.COMMIT, (), step, int(flags) | _COMMITTED)

    def write_note(self, kind: int, text: bytes, data: bytes = b"") -> None:
        self._append(FrameKind.NOTE, _note_sections(kind, text, data))

    @property
    def draft_size(self) -> int:
        return sum(self._drafts.values())

    def write_draft(self, kind: int, text: bytes, data: bytes) -> None:
        """A note that `replace_drafts` will take out again."""
        offset = self.size
        self.write_note(kind, text, data)
        self._drafts[offset] = self.size - offset

    def replace_drafts(self, notes: Sequence[tuple[int, bytes, bytes]], *, are_drafts: bool) -> None:
        """Writes the journal anew beside itself, so that a kill or a reader meets the old one or the new one whole."""
        with self._lock:
            if self._drafts and not self._file.closed and os.getpid() == self._pid and self._is_at(self.path):
                with contextlib.suppress(OSError):  # the drafts stay, and say nothing false
                    self._rewrite(notes, are_drafts)
                    return
            for note in notes:
                (self.write_draft if are_drafts else self.write_note)(*note)

    def _rewrite(self, notes: Sequence[tuple[int, bytes, bytes]], are_drafts: bool) -> None:
        size, _, step, parts = self._position
        drafts: dict[int, int] = {}
        offset, sequence, reopened = len(preamble()), 0, None
        try:
            with files.replacing(self.path, os.fstat(self._file.fileno()).st_mode) as file:
                files.write_all(file, preamble())
                while frame := find_frame(self._file, offset, size, self._journal):
                    offset = frame.end
                    if frame.offset not in self._drafts:
                        place = (self._journal, file.tell(), sequence, frame.step, frame.part)
                        stored = b"".join(stored_blocks(self._file, frame))
                        files.write_all(file, pack_frame(frame.kind, frame.flags, *place, stored, frame.raw_size))
                        sequence += 1
                for note in notes:
                    place = (self._journal, file.tell(), sequence, step, parts)
                    packed = pack_frame(
                        FrameKind.NOTE, 0, *place, *self._compress(FrameKind.NOTE, _note_sections(*note))
                    )
                    drafts |= {file.tell(): len(packed)} if are_drafts else {}
                    files.write_all(file, packed)
                    sequence += 1
                reopened = FileIO(os.dup(file.fileno()), "r+")
        finally:  # Ctrl-C may land after the new file has taken the path
            if reopened is not None and not self._is_at(self.path):
                position = (reopened.tell(), sequence, step, parts)
                self._file, self._position, self._drafts, reopened = reopened, position, drafts, self._file
                files.lock_for_recording(self._file)
            if reopened is not None:
                reopened.close()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._append(FrameKind.CLOSE, ())
            if self._file.closed:
                return
            try:
                self._check_not_removed()
                self._check_not_moved()
                self._file.close()
            except OSError as error:
                self._fail(error)

    def _compress(self, kind: int, sections: Sequence[bytes | bytearray]) -> tuple[bytes, int]:
        raw = b"".join((SECTION_SIZES[kind].pack(*map(len, sections)), *sections))
        return self._compressor.compress(raw), len(raw)

    def _append(
        self, kind: int, sections: Sequence[bytes | bytearray], step: int | None = None, flags: int = 0
    ) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._file.closed:
                return
            try:
                payload = self._compress(kind, sections) if sections else (b"", 0)
                while not self._write_frame(kind, payload, step, flags):
                    pass
                if (now := time.monotonic()) - self._checked > _CHECK_SECONDS:
                    self._look_after_file(now)
            except OSError as error:
                self._fail(error)
            except (MemoryError, zstandard.ZstdError):
                self._fail(OSError(errno.ENOMEM, "Out of memory"))
            except ValueError:
                if not self._file.closed:  # as it is when a signal handler has ended the recording
                    raise

    def _write_frame(self, kind: int, payload: tuple[bytes, int], step: int | None, flags: int) -> bool:
        """False if a signal handler wrote frames of its own meanwhile, so that this one has to be written again."""
        position = size, sequence, last_step, parts = self._position
        if step is None:
            step = last_step
        elif step != last_step:
            parts = 0
        frame = pack_frame(kind, flags, self._journal, size, sequence, step, parts, *payload)
        parts = 0 if kind == FrameKind.COMMIT else parts + (kind == FrameKind.ROWS)
        following = (size + len(frame), sequence + 1, step, parts)
        if self._file.tell() != size:  # an earlier write was interrupted
            self._file.seek(self._position[0])
            self._file.truncate()
        files.write_all(self._file, frame)
        if self._position is position:  # no call between this test and the assignment, so no handler runs there
            self._position = following
            return True
        return False

    def _look_after_file(self, now: float) -> None:
        self._checked = now
        self._check_not_removed()
        if now - self._synced > _SYNC_SECONDS:
            files.sync(self._file)
            self._synced = time.monotonic()

    def _check_not_removed(self) -> None:
        # Writes to a removed file succeed, and vanish when it is closed. Some file systems never count links.
        if os.fstat(self._file.fileno()).st_nlink == 0 and not self._is_at(self.path):
            raise FileNotFoundError(errno.ENOENT, f"The file or its folder was removed{self._rescue()}")

    def follow_move(self) -> None:
        """Without locks, another job that takes the path moves this file aside."""
        if not self._file.closed and not self._is_at(self.path):
            aside = self.path.parent.glob(f"{glob.escape(self.path.name)}.[0-9]*")
            self.path = next(filter(self._is_at, aside), self.path)

    def _check_not_moved(self) -> None:
        self.follow_move()
        if not self._is_at(self.path):
            raise FileNotFoundError(errno.ENOENT, "The file or its folder was moved, so the trace stays unsealed")

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _rescue(self) -> str:
        """Copy the removed file, which is still open, to the temporary folder, and say where it is."""
        with (
            contextlib.suppress(OSError),
            tempfile.NamedTemporaryFile(prefix="nananalyze-", suffix=".h5", delete=False) as copy,
        ):
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy)
            return f" (a copy is at {files.shown(copy.name)})"
        return ""

    def _fail(self, error: OSError) -> None:
        self.failed = error
        with contextlib.suppress(OSError):
            self._file.close()
        warn(f"stopped writing {files.shown(self.path)}: {files.reason(error)}; the run goes on")


def _note_sections(kind: int, text: bytes, data: bytes) -> list[bytes]:
    return [_NOTE.pack(kind, NO_ROW, len(text), len(data)), text, data]
