"""The other traces of a program that spawned its ranks: the parent's, and those of its other spawns."""

from collections.abc import Iterator
from pathlib import Path

from analyzer.errors import AnalysisError
from analyzer.reading.run import Run, name_and_age
from recorder.tracefile.errors import TraceError


def relatives(run: Run) -> Iterator[tuple[Path, Run | None]]:
    """Each is open until the next is asked for. It is None if its files are missing, or from another launch."""
    own_ids, spawns = _spawn_ids(run), _spawns(run)
    for name in {note.facts["trace"] for trace in run.traces.values() for note in trace.notes("parent")}:
        if parent := _open(path := _beside(run, name)):
            with parent:
                if own_ids & _spawns(parent).keys():
                    spawns |= _spawns(parent)
                    if not _spawns(run):  # or the parent is one of the ranks
                        yield path, parent
    for spawn, name in spawns.items():
        if name is None or spawn in own_ids:
            continue
        if (ranks := _open(path := _beside(run, name))) is None:
            yield path, None
            continue
        with ranks:
            yield path, ranks if spawn in _spawn_ids(ranks) else None


def _spawn_ids(run: Run) -> set[str]:
    return {note.facts["id"] for trace in run.traces.values() for note in trace.notes("parent")}


def _spawns(run: Run) -> dict[str, str | None]:
    return {note.facts["id"]: note.facts["trace"] for trace in run.traces.values() for note in trace.notes("spawn")}


def _beside(run: Run, name: str) -> Path:
    own = run.trace().path
    return own.parent / (Path(name).name + name_and_age(own)[1])


def _open(path: Path) -> Run | None:
    try:
        return Run([path])
    except (AnalysisError, TraceError):
        return None
