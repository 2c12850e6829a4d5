"""Takes a recording's rows and notes to its file, leaving out what `keep_last` and `max_bytes` do not allow."""

import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zstandard

from recorder.capture.rows import Strings, to_json
from recorder.options import Options
from recorder.ranks import new_run_id, this_rank
from recorder.tracefile.errors import TraceError
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.messages import warn
from recorder.tracefile.progress import progress_bar
from recorder.tracefile.schema import StepFlag
from recorder.tracefile.seal import seal

MAX_BAD_STEPS = 8  # that are kept or run again; the first is the one that matters
_LAST_STEPS_OF_A_FULL_FILE = 2
_RESERVED_BYTES = 256 << 10  # for the sealed file's own structure, and for saying that the file is full
_FRAME_BYTES = 256

_Write = tuple[Callable[..., None], tuple[Any, ...]]


@dataclass
class _HeldStep:
    number: int
    writes: list[_Write] = field(default_factory=list)
    size: int = 0  # in the file; only worked out under `max_bytes`


class Sink:
    """Every write goes through one queue, so that a signal handler's `close` finishes whatever it interrupted."""

    def __init__(self, path: str | os.PathLike[str], strings: Strings, options: Options) -> None:
        self.rank = rank = this_rank()
        self.run_id = new_run_id(rank, Path(path))
        if options.on_bad == "pdb" and rank.world_size > 1:
            raise ValueError('`on_bad="pdb"` would leave the other ranks waiting; use "raise", then `break_at`')
        header = {"run_id": self.run_id, "rank": rank.number, "world_size": rank.world_size}
        self._journal = JournalWriter(rank.path_of(Path(path)), header, overwrite=options.overwrite)
        self._strings = strings
        self._process = os.getpid()
        self.path = self._journal.path
        self._keep_last = options.keep_last
        self._limit = None if options.max_bytes is None else options.max_bytes - _RESERVED_BYTES
        self._queue: deque[_Write] = deque()
        self._attempt: tuple[_Write, int] | None = None  # the write under way, and the journal's size before it
        self._held: deque[_HeldStep] = deque()
        self._bad_steps = 0
        self._was_bad = False
        self._is_full = False
        self._said: set[str] = set()

    def write_rows(self, step: int, tables: Mapping[str, bytearray]) -> None:
        self._add_to_step(step, (self._journal.write_rows, (step, tables)), *tables.values())

    def commit(self, step: int, flags: int, is_bad: bool) -> None:
        self._add_to_step(step, (self._journal.commit, (step, flags)))
        is_new_trouble, self._was_bad = is_bad and not self._was_bad, is_bad
        self._bad_steps += is_new_trouble
        if self._keep_last is None:
            self._commit_until_half_full(is_bad)
            return
        is_kept = is_new_trouble and self._bad_steps <= MAX_BAD_STEPS
        is_tail = self._keep_last > 0 and bool(flags & StepFlag.TAIL)  # leftover ops must not push out a real step
        while len(self._held) > max(self._keep_last + is_tail, is_kept):
            self._held.popleft()
        if is_kept:
            self._release_held(is_bad=True)
        elif is_new_trouble:
            self._say("remark", f"more than {MAX_BAD_STEPS} separate steps went bad, and the later ones are not kept")

    def write_note(self, kind: str, facts: dict[str, Any], data: bytes = b"") -> None:
        kind_id, text = self._strings.id_of(kind), to_json(facts).encode()
        self._write_strings()
        if self._fits(self._size_of(text, data)):
            self._write((self._journal.write_note, (kind_id, text, data)))
        else:
            self._say("remark", "`max_bytes` left no room for some notes, such as source files")

    def save_held(self) -> None:
        if os.getpid() == self._process:
            self._release_held(is_bad=False)

    def close(self) -> None:
        """Seals the trace. If that fails the journal stays, and every command reads it."""
        if os.getpid() != self._process:
            return
        self.save_held()
        self._journal.close()
        if self._journal.failed:
            return
        try:
            with progress_bar(f"sealing {self.path.name}") as progress:
                seal(self.path, progress=progress)
        except (TraceError, OSError) as error:
            warn(f"{self.path} stays unsealed, but can be read: {error}")

    def _add_to_step(self, step: int, write: _Write, *contents: bytearray) -> None:
        self._write_strings()
        if self._keep_last is None and self._limit is None:
            self._write(write)
            return
        if not self._held or self._held[-1].number != step:
            self._held.append(_HeldStep(step))
        self._held[-1].size += self._size_of(*contents)
        self._held[-1].writes.append(write)

    def _commit_until_half_full(self, is_bad: bool) -> None:
        self._release_held(is_bad=is_bad)
        if self._limit is not None and self._journal.size > self._limit // 2:
            self._keep_last, self._bad_steps = _LAST_STEPS_OF_A_FULL_FILE, 0
            self._say("remark", "once half of `max_bytes` was used, only bad steps and the last steps were kept")

    def _release_held(self, *, is_bad: bool) -> None:
        """Writes the held steps, or the latest of them that fit."""
        steps = list(self._held)
        while steps and not self._fits(sum(step.size for step in steps)):
            del steps[0]
        lost = self._held[-1].number if self._held and not steps else None
        self._queue, self._held = deque([*self._queue, *(write for step in steps for write in step.writes)]), deque()
        self._drain()
        if lost is not None:
            which = "a step that went bad" if is_bad else "a step"
            self._say("gap", f"`max_bytes` left no room for {which}", f" (step {lost})")

    def _write_strings(self) -> None:
        if not (new := self._strings.take_new()):
            return
        texts = (text.encode("utf-8", "replace") for _, text in new)
        if self._limit is None or self._fits(2 * (self._size_of(*texts) + 8 * len(new))):  # they are written twice
            self._queue.append((self._journal.write_strings, (new,)))
            self._drain()
        else:  # whatever came next could refer to them
            self._is_full = True
            self._say("gap", "the file reached `max_bytes`, and the rest of the run is missing")

    def _size_of(self, *contents: bytes | bytearray) -> int:
        return 0 if self._limit is None else len(zstandard.compress(b"".join(contents), -1)) + _FRAME_BYTES

    def _fits(self, size: int) -> bool:
        return self._limit is None or (not self._is_full and self._journal.size + size <= self._limit)

    def _say(self, kind: str, message: str, detail: str = "") -> None:
        """Notes something once, in the reserved room."""
        if message not in self._said:
            self._said.add(message)
            kind_id = self._strings.id_of(kind)
            self._write_strings()
            if self._is_full:
                self._write((self._journal.write_strings, ([(kind_id, kind)],)))
            self._write((self._journal.write_note, (kind_id, to_json({"message": message + detail}).encode())))

    def _write(self, write: _Write) -> None:
        self._queue.append(write)
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            write = self._queue[0]
            if self._attempt is None or self._attempt[0] is not write:
                self._attempt = (write, self._journal.size)
            if self._attempt[1] == self._journal.size:  # or it was written just before an interruption
                write[0](*write[1])
            self._queue.popleft()
        self._attempt = None
