"""The report's first section. The line and the remedy come before all else, so that a small screen shows both."""

from collections.abc import Iterator, Sequence

from analyzer.findings.first_bad.answer import Data, FirstBad, Harm, Source
from analyzer.findings.report import MOST_CITED, Report
from analyzer.findings.timeline.answer import Spike
from analyzer.render.first_bad import describe_data
from analyzer.render.report.blocks import Block, Budget, line_of, op_title, paragraph, quote, row, source, table
from analyzer.words import counted, number, op_at

_TOLD_IN_FULL = 3  # of the spikes and the noticed values; tables list the rest


def finding(report: Report, budget: Budget) -> list[Block]:
    found, culprit = report.first_bad, report.first_bad.culprit
    blocks = list(_answer(report))
    blocks += [paragraph(gap, "warn", "gap") for gap in budget.first(found.gaps, 20, "gaps", "info")]
    if fed := describe_data(found.data):
        blocks.append(paragraph(fed, "data", "data"))
    facts = budget.first([*(culprit.evidence if culprit else ()), *found.remarks], 40, "facts", "first-bad")
    blocks += [paragraph(fact, "fact") for fact in facts]
    if found.harm:
        blocks += _meeting(found.harm, report)
    blocks += _spikes(report.timeline.spikes, budget)
    if found.verdict != "bad":
        blocks += [block for made in found.noticed[:_TOLD_IN_FULL] for block in _noticed(made, report, budget)]
    return blocks + _tables(found, budget)


def _answer(report: Report) -> Iterator[Block]:
    culprit, harm = report.first_bad.culprit, report.first_bad.harm
    if culprit:
        yield paragraph(culprit.explanation, "lead")
        yield from source(culprit.op, report.sources, "bad")
        if culprit.remedy:
            yield paragraph(culprit.remedy, "help", "help")
    elif harm:
        what = "a value" if harm.met else "the loss" if harm.role == "loss" else f"{harm.role} `{harm.name}`"
        yield paragraph(f"{what} went bad in step {harm.step}, but no source was found", "lead")
    elif report.first_bad.verdict == "clean":
        yield paragraph("no inf or nan reached a loss, gradient, parameter, optimizer state, buffer or output", "lead")


def _meeting(harm: Harm, report: Report) -> Iterator[Block]:
    if harm.met:
        yield paragraph(f"{harm.met.text}, in step {harm.met.step}", "met", "how the program met it")
        if harm.met.location:
            yield quote(harm.met.location, report.sources, "noted")


def _spikes(spikes: Sequence[Spike], budget: Budget) -> Iterator[Block]:
    for spike in spikes[:_TOLD_IN_FULL]:
        parts = [
            f"in step {spike.step} the gradient norm was {number(spike.norm)}, after at most {number(spike.usual)}"
        ]
        parts += [f"the size came in at {op_at(spike.op)}"] if spike.op else []
        parts += [f"data: {fed}"] if (fed := spike_data(spike)) else []
        yield paragraph("; ".join(parts), "warn spike", "spike", budget.link(spike.op))
    if len(spikes) > _TOLD_IN_FULL:
        yield paragraph(f"Timeline lists {counted(len(spikes) - _TOLD_IN_FULL, 'later spike')} too.", "faint")


def spike_data(spike: Spike) -> str:
    return describe_data(Data(spike.samples, spike.batch, spike.epoch))


def _noticed(made: Source, report: Report, budget: Budget) -> Iterator[Block]:
    born = f"{made.kind} from {op_at(made.op)} in step {made.op.step}: {_why(made)}"
    yield paragraph(born, "warn noticed", "noticed", budget.link(made.op))
    yield from source(made.op, report.sources, "noted")


def _tables(found: FirstBad, budget: Budget) -> list[Block]:
    path = (
        row(op.id, op_title(op), line_of(op.location), op.module or "", op=budget.link(op))
        for op in budget.first(found.path, MOST_CITED, "ops on the path", "first-bad --json")
    )
    is_told = found.verdict != "bad" and len(found.noticed) <= _TOLD_IN_FULL
    return [
        *table("Path from culprit to harm", ("id", "op", "line", "module"), path, closed=True),
        *_sources("Other harmful sources", found.others, budget),
        *_sources("Read by the program, but no harm", () if is_told else found.noticed, budget),
        *_sources("Harmless inf and nan", found.harmless, budget),
    ]


def _sources(title: str, sources: Sequence[Source], budget: Budget) -> list[Block]:
    rows = (
        row(made.op.id, made.kind, op_at(made.op), _why(made), op=budget.link(made.op))
        for made in budget.first(sources, MOST_CITED, title.lower(), "first-bad --all")
    )
    return table(title, ("id", "kind", "op", "why"), rows, closed=True)


def _why(made: Source) -> str:
    repeats = f" ({made.repeats:,} times)" * (made.repeats > 1)
    return made.explanation + repeats + (f"; {made.met.text}" if made.met else "")
