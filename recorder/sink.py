"""Takes a recording's rows and notes to its file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recorder.capture.rows import Strings, to_json
from recorder.messages import warn
from recorder.options import Options
from recorder.ranks import new_run_id, this_rank
from recorder.tracefile.errors import TraceError
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.progress import progress_bar
from recorder.tracefile.seal import seal


class Sink:
    def __init__(self, path: str | os.PathLike[str], strings: Strings, options: Options) -> None:
        self.rank = rank = this_rank()
        self.run_id = new_run_id(rank, Path(path))
        header = {"run_id": self.run_id, "rank": rank.number, "world_size": rank.world_size}
        self._journal = JournalWriter(rank.path_of(Path(path)), header, overwrite=options.overwrite)
        self._strings = strings
        self._process = os.getpid()
        self.path = self._journal.path

    def write_rows(self, step: int, tables: Mapping[str, bytearray]) -> None:
        self._write_strings()
        self._journal.write_rows(step, tables)

    def commit(self, step: int, flags: int, looks_bad: bool) -> None:
        self._journal.commit(step, flags)

    def write_note(self, kind: str, facts: dict[str, Any], data: bytes = b"") -> None:
        kind_id = self._strings.id_of(kind)
        self._write_strings()
        self._journal.write_note(kind_id, to_json(facts).encode(), data)

    def _write_strings(self) -> None:
        if new := self._strings.take_new():
            self._journal.write_strings(new)

    def close(self) -> None:
        """Seals the trace. If that fails the journal stays, and every command reads it."""
        if os.getpid() != self._process:
            return
        self._journal.close()
        if self._journal.failed:
            return
        try:
            with progress_bar(f"sealing {self.path.name}") as progress:
                seal(self.path, progress=progress)
        except (TraceError, OSError) as error:
            warn(f"{self.path} stays unsealed, but can be read: {error}")
