"""The findings of the `nananalyze` command as objects, for notebooks and for assertions in tests."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from analyzer.findings.diff import Diff, diff
from analyzer.findings.first_bad import FirstBad, first_bad
from analyzer.findings.grads import Grads, grads
from analyzer.findings.graph import Graph, View, graph, trace_to_draw
from analyzer.findings.info import Info, describe
from analyzer.findings.ops import OpFilter, ops
from analyzer.findings.replay import Replay, replay
from analyzer.findings.show import OpDetails, choose_op, show
from analyzer.findings.timeline import Timeline, timeline
from analyzer.reading.model import Op
from analyzer.reading.run import Run, StrPath
from analyzer.render.notebook import teach_findings_to_display

__all__ = ["Analysis", "Diff", "FirstBad", "Grads", "Graph", "Info", "OpDetails", "Replay", "Timeline"]

teach_findings_to_display()


class Analysis:
    """An open run. Each method answers like the command of its name, and the answer outlives `close`."""

    def __init__(self, path: StrPath, *more_paths: StrPath) -> None:
        self._run = Run([path, *more_paths])
        self._name = shlex.join(map(os.fsdecode, (path, *more_paths)))

    def __enter__(self) -> "Analysis":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._run.close()

    def info(self, *, rank: int | None = None) -> Info:
        return describe(self._run, rank)

    def first_bad(self, *, above: float | None = None) -> FirstBad:
        if above is not None and not 0 < above < float("inf"):
            raise ValueError(f"`above` must be a positive finite number, not {above!r}")
        return replace(first_bad(self._run, above), trace=self._name)

    def diff(
        self,
        other: "Analysis | StrPath | None" = None,
        *,
        steps: tuple[int, int] | None = None,
        exact: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        rank: int | None = None,
    ) -> Diff:
        """With no `other`, compares the ranks of this run with each other."""
        with ExitStack() as opened:
            if other is not None and not isinstance(other, Analysis):
                other = opened.enter_context(Analysis(other))
            second = None if other is None else other._run
            return diff(self._run, second, steps=steps, exact=exact, rtol=rtol, atol=atol, rank=rank)

    def grads(self, *, step: int | None = None, rank: int | None = None) -> Grads:
        return grads(self._run.trace(rank), step)

    def graph(
        self,
        *,
        step: int | None = None,
        backward: bool | None = None,
        module: str | None = None,
        around: Op | str | None = None,
        depth: int | None = None,
        full: bool = False,
        against: "Analysis | StrPath | None" = None,
        above: float | None = None,
        rank: int | None = None,
    ) -> Graph:
        if depth is not None and (full or depth < 1):
            raise ValueError("`depth` must be at least 1, and does not go with `full`")
        found = self.first_bad(above=above)
        difference = None if against is None else self.diff(against)
        view = View(step, backward, found.above, module, around.id if isinstance(around, Op) else around, depth, full)
        return graph(trace_to_draw(self._run, found, difference, rank), found, view, difference)

    def timeline(self, *, rank: int | None = None) -> Timeline:
        return timeline(self._run.trace(rank))

    def ops(self, *, rank: int | None = None, **filters: Any) -> Iterator[Op]:
        """Filters are the command's options. Ops are read as they are asked for, so keep the run open meanwhile."""
        return iter(ops(self._run.trace(rank), OpFilter(**filters)))

    def show(self, op: Op | str | None = None, *, rank: int | None = None) -> OpDetails:
        """`op` is an op or its id; by default the culprit."""
        chosen = self._choose(op, rank)
        return show(self._run.trace(chosen.rank), chosen.id)

    def replay(self, op: Op | str | None = None, *, rank: int | None = None) -> Replay:
        """`op` is an op or its id; by default the culprit."""
        chosen = self._choose(op, rank)
        return replay(self._run.trace(chosen.rank), chosen)

    def _choose(self, op: Op | str | None, rank: int | None) -> Op:
        return op if isinstance(op, Op) else choose_op(self._run, op, rank)
