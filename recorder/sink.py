"""Takes a recording's rows and notes to its file, leaving out what `keep_last` and `max_bytes` do not allow."""

import os
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import zstandard

from recorder.berth import Berth
from recorder.environment import Rank
from recorder.internals.patches import Patches
from recorder.options import Options
from recorder.ranks import this_rank, when_a_group_forms
from recorder.tracefile.errors import TraceError
from recorder.tracefile.messages import warn
from recorder.tracefile.progress import progress_bar
from recorder.tracefile.schema import StepFlag
from recorder.tracefile.seal import seal
from recorder.tracefile.strings import Strings, to_json

MAX_BAD_STEPS = 8  # that are kept or run again; the first is the one that matters
_LAST_STEPS_OF_A_FULL_FILE = 2
_RESERVED_BYTES = 256 << 10  # for the sealed file's own structure, and for saying that the file is full
_FRAME_BYTES = 256
_DRAFT_BYTES = 2 << 20
_NO_ROOM_FOR_NOTES = "`max_bytes` left no room for some notes, such as source files"

Note = tuple[dict[str, Any], bytes]
_Write = tuple[Callable[..., None], tuple[Any, ...]]


@dataclass
class _HeldStep:
    number: int
    writes: list[_Write] = field(default_factory=list)
    size: int = 0  # in the file; only worked out under `max_bytes`
    births: frozenset[int] = frozenset()
    is_wanted: bool = False


class Needs(NamedTuple):
    """Steps with births that a step refers to, and those whose infs and nans are still alive when it ends."""

    births: frozenset[int] = frozenset()
    alive: frozenset[int] = frozenset()


class Sink:
    """Every write goes through one queue, so that a signal handler's `close` finishes whatever it interrupted."""

    def __init__(self, path: str | os.PathLike[str], strings: Strings, options: Options) -> None:
        if options.on_bad == "pdb" and this_rank().world_size > 1:
            raise ValueError('`on_bad="pdb"` would leave the other ranks waiting; use "raise", then `break_at`')
        self._berth = Berth(Path(path), overwrite=options.overwrite)
        self._journal = self._berth.journal
        self._lock = RLock()  # for a thread that saves what is held while the main thread hangs
        self._is_unwanted = self.is_sealing = False
        self.wants_seal = True  # False for a trace that is about to be deleted
        self._strings = strings
        self._process = os.getpid()
        self._keep_last = options.keep_last
        self._limit = None if options.max_bytes is None else options.max_bytes - _RESERVED_BYTES
        self._queue: deque[_Write] = deque()
        self._attempt: tuple[_Write, int] | None = None  # the write under way, and the journal's size before it
        self._held: deque[_HeldStep] = deque()
        self._older: list[_HeldStep] = []  # too old for `keep_last`, but with a birth that may yet do harm
        self._saved_step: int | None = None  # of which a part is in the file, so that the rest must follow
        self._bad_steps = 0
        self._was_bad = False
        self._is_full = False
        self._said: set[str] = set()
        self._patches = Patches()
        when_a_group_forms(self._patches, self._join_group)

    @property
    def rank(self) -> Rank:
        return self._berth.rank

    @property
    def run_id(self) -> str:
        return self._berth.run_id

    @property
    def path(self) -> Path:
        self._take_name()
        return self._journal.path

    @property
    def given_path(self) -> Path:
        """The path as it was given, with no rank in it; or the one that the file has got instead."""
        return self._berth.given_path

    @property
    def shell_path(self) -> Path:
        """What the user can pass to `nananalyze`."""
        self._take_name()
        return self._berth.shell_path

    @property
    def has_name(self) -> bool:
        """False for a process that the program started, until it joins a group or ends a step."""
        return not self._berth.is_passing

    def move(self, name: str | None = None) -> None:
        with self._lock:
            self._berth.move(name)

    def discard(self) -> None:
        """A trace that has no name yet is removed as it closes, unless something goes bad until then."""
        self._is_unwanted = not self._berth.has_group

    def _take_name(self) -> None:
        if not self.has_name:
            self.move()

    def _join_group(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._berth.join_group()

    def write_rows(self, step: int, tables: Mapping[str, bytearray]) -> None:
        with self._lock:
            self._add_to_step(step, (self._journal.write_rows, (step, tables)), *tables.values())

    def commit(self, step: int, flags: int, needs: Needs, *, is_bad: bool, is_wanted: bool) -> None:
        """A bad step is written at once, with those before it. A wanted one is written when it grows too old."""
        if is_bad or is_wanted or not self._is_unwanted:
            self._take_name()
        with self._lock:
            self._commit(step, flags, needs, is_bad, is_wanted)

    def _commit(self, step: int, flags: int, needs: Needs, is_bad: bool, is_wanted: bool) -> None:
        self._add_to_step(step, (self._journal.commit, (step, flags)))
        is_new_trouble, self._was_bad = is_bad and not self._was_bad, is_bad
        self._bad_steps += is_new_trouble
        if self._keep_last is None:
            self._commit_until_half_full(is_bad)
            return
        is_kept = (is_new_trouble and self._bad_steps <= MAX_BAD_STEPS) or step == self._saved_step
        is_tail = self._keep_last > 0 and bool(flags & StepFlag.TAIL)  # leftover ops must not push out a real step
        self._held[-1].is_wanted = is_wanted
        self._hold_only(max(self._keep_last + is_tail, is_kept), needs)
        if is_kept:
            self._release_held(is_bad=True)
        elif is_new_trouble:
            self._say("remark", f"more than {MAX_BAD_STEPS} separate steps went bad, and not all later ones are kept")

    def save_running(self, step: int, needs: Needs) -> None:
        """Writes what there is of a bad step that has not ended."""
        self._take_name()
        with self._lock:
            self._saved_step = step
            if self._keep_last is not None and self._held:
                self._hold_only(max(self._keep_last, 1), needs)
            self._release_held(is_bad=True)

    def write_note(self, kind: str, facts: dict[str, Any], data: bytes = b"") -> None:
        kind_id, text = self._strings.id_of(kind), to_json(facts).encode()
        self._write_strings()
        if self._fits(self._size_of(text, data)):
            self._write((self._journal.write_note, (kind_id, text, data)))
        else:
            self._say("remark", _NO_ROOM_FOR_NOTES)

    def write_drafts(self, kind: str, notes: list[Note]) -> None:
        """Notes for whoever reads the trace before `replace_drafts` is called."""
        self._take_name()
        for note in self._fitting(kind, notes):
            self._write((self._journal.write_draft, note))

    def replace_drafts(self, kind: str, notes: list[Note], *, are_drafts: bool) -> None:
        fitting = self._fitting(kind, notes, freed=self._journal.draft_size)
        self._journal.replace_drafts(fitting, are_drafts=are_drafts)

    @property
    def has_many_drafts(self) -> bool:
        """Replacing them copies the rest of the file, so they may grow as large as that."""
        drafts = self._journal.draft_size
        allowed = max(_DRAFT_BYTES, self._journal.size - drafts)
        return drafts > (allowed if self._limit is None else min(allowed, self._limit // 4))

    def _fitting(self, kind: str, notes: list[Note], freed: int = 0) -> list[tuple[int, bytes, bytes]]:
        """All of them, or the last ones."""
        encoded = [(self._strings.id_of(kind), to_json(facts).encode(), data) for facts, data in notes]
        self._write_strings()
        sizes = [self._size_of(text, data) for _, text, data in encoded]
        while encoded and not self._fits(sum(sizes) - freed):
            del encoded[0], sizes[0]
            self._say("remark", _NO_ROOM_FOR_NOTES)
        return encoded

    def save_held(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._release_held(is_bad=False)

    def close(self) -> None:
        """Seals the trace. If that fails the journal stays, and every command reads it."""
        if os.getpid() != self._process:
            return
        self._patches.undo()
        if not self._is_unwanted:
            self._take_name()
        self.save_held()
        self._journal.close()
        if not self.has_name:
            with suppress(OSError):
                self._journal.path.unlink()
        elif self.wants_seal and not self._journal.failed:
            self._seal()

    def _seal(self) -> None:
        self.is_sealing = True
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

    def _hold_only(self, count: int, needs: Needs) -> None:
        self._held[-1].births = needs.births
        while len(self._held) > count:
            step = self._held.popleft()
            self._older.append(step)
            if step.is_wanted:
                self._drop_older(needs.alive | {step.number})
                self._release(self._older[:-1], [step], is_bad=False)
        self._drop_older(needs.alive)

    def _drop_older(self, alive: frozenset[int]) -> None:
        referring = (*self._held, *(step for step in self._older if step.number in alive))
        needed = alive.union(*(step.births for step in referring))
        self._older = [step for step in self._older if step.number in needed]

    def _commit_until_half_full(self, is_bad: bool) -> None:
        self._release_held(is_bad=is_bad)
        if self._limit is not None and self._journal.size > self._limit // 2:
            self._keep_last, self._bad_steps = _LAST_STEPS_OF_A_FULL_FILE, 0
            self._say("remark", "once half of `max_bytes` was used, only bad steps and the last steps were kept")

    def _release_held(self, *, is_bad: bool) -> None:
        self._release(self._older, list(self._held), is_bad=is_bad)

    def _release(self, older: list[_HeldStep], latest: list[_HeldStep], *, is_bad: bool) -> None:
        """Writes the steps. If not all fit, the last comes first, then its births, then the others from the latest."""
        steps, births = [*older, *latest], latest[-1].births if latest else frozenset()
        chosen = sorted(
            steps, key=lambda step: (step is steps[-1], step.number in births or step.is_wanted, step.number)
        )
        while chosen and not self._fits(sum(step.size for step in chosen)):
            del chosen[0]
        writes = [write for step in sorted(chosen, key=lambda step: step.number) for write in step.writes]
        kept = deque(step for step in self._held if not steps or step.number > steps[-1].number)
        self._queue, self._held, self._older = deque([*self._queue, *writes]), kept, []
        self._drain()
        if latest and not chosen:
            which = "a step that went bad" if is_bad else "a step"
            self._say("gap", f"`max_bytes` left no room for {which}", f" (step {latest[-1].number})")

    def _write_strings(self) -> None:
        if not (new := self._strings.take_new()):
            return
        texts = (text.encode("utf-8", "replace") for _, text in new)
        if self._limit is None or self._fits(2 * (self._size_of(*texts) + 8 * len(new))):  # they are written twice
            self._write((self._journal.write_strings, (new,)))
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
        with self._lock:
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
