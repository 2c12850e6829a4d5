"""Brings a trace in any state to a sealed one whose every chunk can be read."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from recorder.tracefile import files
from recorder.tracefile.datasets import reading
from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import BLOCK_SIZE, first_frame
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.salvage import salvage
from recorder.tracefile.seal import Progress, seal


class Repair(NamedTuple):
    action: Literal["sealed", "salvaged", "already sealed"]
    original: Path | None = None  # where a salvaged file was moved to


def repair(
    path: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, progress: Progress | None = None
) -> Repair:
    """Works in place unless `output` is given."""
    source = files.absolute(path)
    target = source if output is None else files.absolute(output)
    with files.open_trace(source) as file, reading(files.shown(source)):
        is_journal = first_frame(file) is not None
    if is_journal:
        seal(source, target, progress)
        return Repair("sealed")
    with TraceFile(source) as trace:
        try:
            if any(trace.bad_chunks(progress)):
                return _salvage(trace, target, progress)
            if target != source:
                _copy(source, target)
            return Repair("already sealed")
        except OSError as error:
            raise TraceError(f"cannot write {files.shown(target)}: {files.reason(error)}") from error


def _salvage(trace: TraceFile, target: Path, progress: Progress | None) -> Repair:
    with files.replacing(target, trace.path.stat().st_mode) as output:
        salvage(trace, output, progress)
        trace.close()
        # Salvage drops whole steps, readable parts included, so the original is worth keeping.
        return Repair("salvaged", files.move_aside(target) if target == trace.path else None)


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as file, files.replacing(target, source.stat().st_mode) as output:
        while block := file.read(BLOCK_SIZE):
            files.write_all(output, block)
