"""Cuts a sequence of ops into a few runs along module boundaries.

Each run is contiguous in the order of execution, so folding makes no cycle that the ops did not have.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from analyzer.findings.graph.modules import Path, common_path


@dataclass(frozen=True)
class Run:
    start: int
    stop: int
    is_module: bool = False  # one call of a module, which names it better than its ops do
    final: bool = False

    def __len__(self) -> int:
        return self.stop - self.start


def between(count: int, cuts: Collection[int]) -> list[Run]:
    """Each position in `cuts` alone, and what lies between them."""
    bounds = sorted({0, count, *cuts, *(cut + 1 for cut in cuts)})
    return [Run(start, stop) for start, stop in pairwise(bounds)]


def to_depth(runs: list[Run], paths: Sequence[Path], depth: int) -> list[Run]:
    """One run for each call of a module `depth` levels down."""
    return [part for run in runs for part in _by_module(run, paths, depth)]


def to_budget(
    runs: list[Run], paths: Sequence[Path], budget: int, widest: int, may_open: Callable[[Run], bool]
) -> list[Run]:
    """Opens the largest runs while there are at most `budget`, each into at most `widest`.

    Runs of one size open together or not at all, so that repeated layers look alike.
    """
    splits: dict[Run, list[Run]] = {}
    refused: set[int] = set()
    while True:
        for run in runs:
            if run not in splits:
                splits[run] = _shortened(_parts(run, paths), widest) if may_open(run) else [run]
        sizes = {len(run) for run in runs if len(splits[run]) > 1} - refused
        if not sizes:
            return runs
        size = max(sizes)
        opened = [part for run in runs for part in (splits[run] if len(run) == size else [run])]
        if len(opened) <= budget:
            runs = opened
        else:
            refused.add(size)


def _parts(run: Run, paths: Sequence[Path]) -> list[Run]:
    if run.final or len(run) == 1:
        return [run]
    parts = _by_module(run, paths, len(common_path(paths[run.start : run.stop])) + 1)
    if len(parts) > 1:
        return parts
    return [Run(position, position + 1) for position in range(run.start, run.stop)]


def _by_module(run: Run, paths: Sequence[Path], level: int) -> list[Run]:
    parts, start = [], run.start
    for path, members in groupby(paths[run.start : run.stop], key=lambda path: path[:level]):
        stop = start + sum(1 for _ in members)
        parts.append(Run(start, stop, is_module=len(path) == level))
        start = stop
    return parts


def _shortened(parts: list[Run], widest: int) -> list[Run]:
    """Of too many parts, the first and last few, and one run for all between."""
    if len(parts) <= widest:
        return parts
    ends = max(1, widest // 4)
    return [*parts[:ends], Run(parts[ends].start, parts[-ends].start, final=True), *parts[-ends:]]
