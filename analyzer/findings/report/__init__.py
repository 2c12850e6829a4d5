"""Every analysis of one run, and the ops and source lines that go with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from analyzer.findings.diff import Diff, diff
from analyzer.findings.first_bad import first_bad
from analyzer.findings.first_bad.answer import FirstBad
from analyzer.findings.grads import grads
from analyzer.findings.grads.answer import Grads
from analyzer.findings.graph import trace_to_draw
from analyzer.findings.graph.build import comparison, headline
from analyzer.findings.report.excerpt import MOST_OPS, Entry, excerpt
from analyzer.findings.report.pictures import Picture, pictures
from analyzer.findings.timeline import timeline
from analyzer.findings.timeline.answer import Timeline
from analyzer.reading.model import Frame, Op
from analyzer.reading.run import Run
from analyzer.reading.trace import Trace

__all__ = ["MOST_CITED", "MOST_OPS", "Entry", "Picture", "Report", "report"]

MOST_CITED = 200  # of each list whose rows lead to ops


@dataclass(frozen=True)
class Report:
    path: str
    rank: int
    verdict: str  # that of the diff, unless there is none or the run itself is bad
    headline: str
    first_bad: FirstBad
    pictures: tuple[Picture, ...]  # whole graphs, then the insides of folds, each after the picture that holds it
    timeline: Timeline
    grads: Grads
    diff: Diff | None
    ops: dict[str, Entry]  # of this rank, by id, the most telling first
    op_count: int
    sources: dict[str, dict[int, str]]  # the files whose lines are shown
    setup: dict[str, Any]


def report(run: Run, against: Run | None = None, *, above: float | None = None, rank: int | None = None) -> Report:
    found = first_bad(run, above=above)
    difference = diff(run, against) if against else None
    trace = trace_to_draw(run, found, None, rank)
    drawn, history = pictures(trace, found, difference), timeline(trace)
    parting = difference.first.a if difference and difference.first else None
    cited = [op for op in _cited(trace, found, parting, history) if op and op.rank == trace.rank]
    boxed = [op for picture in drawn for op in picture.ops]
    leading = None if found.verdict == "bad" else difference
    files = {frame.file: owner for owner, frame in _quoted(found, parting) if frame}
    return Report(
        path=str(trace.path),
        rank=trace.rank,
        verdict=leading.verdict if leading else found.verdict,
        headline=comparison(leading) if leading else headline(found, found.above),
        first_bad=found,
        pictures=drawn,
        timeline=history,
        grads=grads(trace),
        diff=difference,
        ops=excerpt(trace, found, parting, cited, boxed),
        op_count=trace.op_count,
        sources={file: run.trace(owner).source(file) for file, owner in files.items()},
        setup=trace.setup,
    )


def _cited(trace: Trace, found: FirstBad, parting: Op | None, history: Timeline) -> Iterator[Op | None]:
    """What the report's text and tables name, its subject first."""
    yield from (found.culprit.op if found.culprit else None, parting, *found.path[:MOST_CITED])
    yield from (source.op for source in (*found.others[:MOST_CITED], *found.noticed[:MOST_CITED]))
    yield from (spike.op for spike in history.spikes[:MOST_CITED])
    yield from (source.op for source in found.harmless[:MOST_CITED])
    tables = (history.headroom, history.float16_overflow, history.float16_underflow)
    yield from map(trace.op, sorted(extreme.op_id for table in tables for extreme in table[:MOST_CITED]))


def _quoted(found: FirstBad, parting: Op | None) -> Iterator[tuple[int, Frame | None]]:
    """The lines to show among their neighbours, each with the rank whose trace holds its file."""
    sources = filter(None, (found.culprit, *found.noticed[:MOST_CITED]))
    for op in filter(None, (parting, *(source.op for source in sources))):
        yield from ((op.rank, op.location), (op.rank, op.library_location))
    if found.harm and found.harm.met:
        yield found.harm.rank, found.harm.met.location
