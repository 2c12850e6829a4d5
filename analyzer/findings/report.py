"""Every analysis of one run, and the ops and source lines that go with them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.findings.diff import Diff, diff
from analyzer.findings.first_bad import first_bad
from analyzer.findings.first_bad.answer import FirstBad
from analyzer.findings.grads import grads
from analyzer.findings.grads.answer import Grads
from analyzer.findings.graph import Graph, View, graph, trace_to_draw
from analyzer.findings.graph.build import comparison, headline
from analyzer.findings.timeline import timeline
from analyzer.findings.timeline.answer import Timeline
from analyzer.reading.model import Op
from analyzer.reading.run import Run
from analyzer.reading.trace import Trace

MOST_OPS = 6_000
_MOST_CITED = 200  # of each list in the finding


@dataclass(frozen=True)
class Report:
    path: str
    rank: int
    verdict: str  # that of the diff, unless there is none or the run itself is bad
    headline: str
    first_bad: FirstBad
    graphs: dict[str, Graph]  # by title
    timeline: Timeline
    grads: Grads
    diff: Diff | None
    ops: tuple[Op, ...]  # of this rank, the most telling first
    op_count: int
    sources: dict[str, dict[int, str]]  # the files of the culprit and of the op where the runs part
    setup: dict[str, Any]


def report(run: Run, against: Run | None = None, *, above: float | None = None, rank: int | None = None) -> Report:
    found = first_bad(run, above=above)
    above = found.above
    difference = diff(run, against) if against else None
    trace = trace_to_draw(run, found, None, rank)
    graphs = _graphs(trace, found, difference, above)
    parting = difference.first.a if difference and difference.first else None
    subjects = [op for op in (found.culprit and found.culprit.op, parting) if op]
    cited = [
        *subjects,
        *(box.op for drawn in graphs.values() for box in drawn.boxes if box.op),
        *found.path[:_MOST_CITED],
        *(source.op for sources in (found.others, found.noticed, found.harmless) for source in sources[:_MOST_CITED]),
    ]
    ops = {op.id: op for op in cited if op.rank == trace.rank}
    for op in islice(_nearest_first(trace, next(iter(ops.values()), None)), MOST_OPS):
        ops.setdefault(op.id, op)
    leading = None if found.verdict == "bad" else difference
    return Report(
        path=str(trace.path),
        rank=trace.rank,
        verdict=leading.verdict if leading else found.verdict,
        headline=comparison(leading) if leading else headline(found, above),
        first_bad=found,
        graphs=graphs,
        timeline=timeline(trace),
        grads=grads(trace),
        diff=difference,
        ops=tuple(ops.values())[:MOST_OPS],
        op_count=trace.op_count,
        sources={
            frame.file: run.trace(op.rank).source(frame.file)
            for op in subjects
            for frame in (op.location, op.library_location)
            if frame
        },
        setup=trace.setup,
    )


def _graphs(trace: Trace, found: FirstBad, difference: Diff | None, above: float | None) -> dict[str, Graph]:
    if not trace.op_count:
        return {}
    first = graph(trace, found, View(above=above))
    titles = {False: "Ops", True: "Autograd graph"}
    graphs = {titles[first.backward]: first}
    with suppress(AnalysisError):  # the step ran no backward pass
        graphs[titles[not first.backward]] = graph(trace, found, View(first.step, not first.backward, above))
    if difference and difference.first and difference.first.a and difference.first.rank == trace.rank:
        parting = {"Where the runs part": graph(trace, found, View(above=above), difference)}
        return {**graphs, **parting} if found.culprit else {**parting, **graphs}
    return graphs


def _nearest_first(trace: Trace, centre: Op | None) -> Iterator[Op]:
    """Outward from `centre` in its step, then the nearest other steps. Lazy, so a trace's length does not matter."""
    middle = centre.step if centre else max(trace.step_numbers, default=0)
    for number in sorted(trace.step_numbers, key=lambda number: abs(number - middle)):
        step = trace.step(number)
        start = centre.index if centre and number == middle else 0
        for distance in range(len(step)):
            yield from (step.op(index) for index in (start + distance, start - distance - 1) if 0 <= index < len(step))
