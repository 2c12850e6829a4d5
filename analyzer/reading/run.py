"""The traces of one run: a single file, or one for each rank."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from analyzer.errors import AnalysisError
from analyzer.reading.trace import Progress, Trace
from recorder.tracefile.errors import ForeignFileError

StrPath = str | os.PathLike[str]
_CACHE_BYTES_OF_ALL_RANKS = 384 << 20


class Run:
    """`paths` are files, globs or folders; `run.h5` also stands for `run.rank0.h5`, `run.rank1.h5` and so on."""

    def __init__(self, paths: Sequence[StrPath], progress: Progress | None = None) -> None:
        files = dict.fromkeys(file for path in paths for file in _expand(path))
        with ExitStack() as opened:
            traces, foreign = [], []
            for file in files:
                try:
                    traces.append(opened.enter_context(Trace(file, progress)))
                except ForeignFileError as error:  # a folder or a glob may hold data and checkpoints too
                    foreign.append(error)
            if not traces:
                raise foreign[0]
            self.traces = _by_rank(_without_parents(traces))
            for trace in traces:
                trace.file.cache_limit = min(trace.file.cache_limit, _CACHE_BYTES_OF_ALL_RANKS // len(traces))
            self._opened = opened.pop_all()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    @property
    def op_count(self) -> int:
        return sum(trace.op_count for trace in self.traces.values())

    @property
    def world_size(self) -> int:
        return max(trace.world_size for trace in self.traces.values())

    @property
    def gaps(self) -> tuple[str, ...]:
        if self.world_size == 1:
            return self.trace().gaps
        gaps = [f"rank {rank}: {gap}" for rank, trace in self.traces.items() for gap in trace.gaps]
        absent = self.world_size - len(self.traces)
        named = [str(rank) for rank in range(min(self.world_size, len(self.traces) + 8)) if rank not in self.traces]
        if absent > 0:
            more = f" and {absent - len(named)} more" if absent > len(named) else ""
            gaps.append(f"the trace of rank {', '.join(named)}{more} is missing")
        return tuple(gaps)

    def trace(self, rank: int | None = None) -> Trace:
        """The trace of one rank, by default the lowest."""
        if rank is None:
            return next(iter(self.traces.values()))
        if rank not in self.traces:
            nearest = sorted(sorted(self.traces, key=lambda known: abs(known - rank))[:3])
            raise AnalysisError(f"no trace of rank {rank}; nearest: {', '.join(map(str, nearest))}")
        return self.traces[rank]


def _expand(given: StrPath) -> list[Path]:
    path = Path(given).expanduser()
    if path.is_dir():
        files = sorted(path.glob("*.h5"))
        if not files:
            raise AnalysisError(f"{path} is a folder with no .h5 trace in it")
        return files
    if path.exists():
        return [path]
    name, age = name_and_age(path)
    found = _rank_files(path, "") or _rank_files(name, age)
    parent = path.with_name(f"{name.stem}.parent{name.suffix}{age}")  # all that is left if no spawned rank got going
    return found or sorted(map(Path, glob.glob(str(path)))) or [parent if parent.exists() else path]


def name_and_age(path: Path) -> tuple[Path, str]:
    """`run.h5` and `.1`, for a trace that a later run has moved aside to `run.h5.1`."""
    return (path.with_suffix(""), path.suffix) if path.suffix[1:].isdecimal() else (path, "")


def _rank_files(path: Path, age: str) -> list[Path]:
    rank_file = re.compile(rf"{re.escape(path.stem)}\.rank\d+{re.escape(path.suffix + age)}")
    return sorted(file for file in path.parent.glob("*.rank*") if rank_file.fullmatch(file.name))


def _without_parents(traces: list[Trace]) -> list[Trace]:
    """A folder or a glob also holds the trace of the process that spawned the ranks."""
    if len({trace.file.header.get("run_id") for trace in traces}) == 1:
        return traces
    spawns = {note.facts["id"] for trace in traces for note in trace.notes("parent")}
    return [trace for trace in traces if spawns.isdisjoint(note.facts["id"] for note in trace.notes("spawn"))] or traces


def _by_rank(traces: list[Trace]) -> dict[int, Trace]:
    first, by_rank = traces[0], dict[int, Trace]()
    for trace in sorted(traces, key=lambda trace: trace.rank):
        if trace.file.header.get("run_id") != first.file.header.get("run_id"):
            raise AnalysisError(f"{first.path} and {trace.path} are from different runs; name the files of one")
        if trace.rank in by_rank:
            raise AnalysisError(f"{by_rank[trace.rank].path} and {trace.path} both hold rank {trace.rank}")
        by_rank[trace.rank] = trace
    return by_rank
