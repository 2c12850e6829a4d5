"""`first-bad` in the terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from analyzer.findings.first_bad.answer import Data, FirstBad, Meeting, Source
from analyzer.render.json_output import dumps, frame_json, op_json
from analyzer.render.terminal import fact, gap_lines, labelled, op_source_lines, stack_lines, text
from analyzer.words import counted, op_at

_PATH_ENDS_SHOWN = 3
_NOT_BORN_HERE = ("bad-input", "broken-parameter", "broken-buffer", "broken-state", "not-recorded", "missing-rank")


def _source_json(source: Source) -> dict[str, Any]:
    return {
        **op_json(source.op),
        "kind": source.kind,
        "cause": source.cause,
        "explanation": source.explanation,
        "remedy": source.remedy,
        "evidence": source.evidence,
    }


def _meeting_json(met: Meeting | None) -> dict[str, Any] | None:
    if met is None:
        return None
    return {"how": met.how, "text": met.text, "step": met.step, "location": frame_json(met.location)}


def to_json(finding: FirstBad) -> str:
    harm = finding.harm
    answer = {
        "verdict": finding.verdict,
        "culprit": finding.culprit and _source_json(finding.culprit),
        "harm": harm
        and {
            "role": harm.role,
            "name": harm.name,
            "step": harm.step,
            "rank": harm.rank,
            "met": _meeting_json(harm.met),
        },
        **asdict(finding.data),
        "path": [op_json(op) for op in finding.path],
        "others": [_source_json(source) for source in finding.others],
        "noticed": [
            {**_source_json(each), "met": _meeting_json(each.met), "repeats": each.repeats} for each in finding.noticed
        ],
        "harmless": [
            {
                **_source_json(each),
                "absorbed_by": each.absorbed_by and op_json(each.absorbed_by),
                "repeats": each.repeats,
            }
            for each in finding.harmless
        ],
        "unseen": finding.unseen,
        "remarks": finding.remarks,
    }
    return dumps(answer, ops=finding.ops, gaps=finding.gaps)


def headline(finding: FirstBad) -> str:
    source, harm = finding.culprit, finding.harm
    scope = f"{counted(finding.ops, 'op')} in {counted(finding.steps, 'step')}"
    if source is None and harm and harm.met:
        return f"an inf or nan did harm in step {harm.step} ({harm.met.text}), but the trace holds no op that made it"
    if source is None and harm:
        return f"the {harm.role} `{harm.name}` went bad in step {harm.step}, but the trace holds no op that did it"
    if source is None:
        looked_for = "no harm to a loss, gradient, parameter, optimizer state, buffer or output"
        return f"{finding.verdict}: {looked_for} in {scope}" + (", but the trace has gaps" if finding.gaps else "")
    op = source.op
    kind = "large value" if source.kind == "large" else source.kind
    when = f"step {op.step}" + (f" on rank {op.rank}" if finding.world_size > 1 else "")
    name = f"`{op.operator.short_name}`" + (f" of `{op.node}`" if op.node else "")
    if source.cause in _NOT_BORN_HERE:
        return f"{kind} first read in {when}, by {name}: {source.explanation}"
    return f"{kind} born in {when}, {op.phase}, in {name}: {source.explanation}"


def to_lines(finding: FirstBad, trace: str, *, show_stack: bool = False, show_all: bool = False) -> Iterator[Text]:
    """`trace` is how to name the trace in the next command."""
    styles = {"bad": "bold red", "clean": "bold green", "inconclusive": "bold yellow"}
    yield text(headline(finding), styles[finding.verdict])
    source = finding.culprit
    if source:
        yield from op_source_lines(source.op)
        yield from map(fact, source.evidence)
        if len(finding.path) > 1:
            yield fact(f"path: {_path(finding, show_all)}")
    if fed := describe_data(finding.data):
        yield fact(f"data: {fed}")
    if show_all or finding.verdict != "bad":
        yield from _noticed_lines(finding.noticed, show_stack)
    if not show_all:
        yield from _counts(finding)
    yield from (labelled("note", remark) for remark in finding.remarks)
    yield from gap_lines(finding.gaps)
    if source and show_stack:
        yield text("stack, outermost first:", "bold")
        yield from stack_lines(source.op.stack)
    if show_all:
        yield from _listing("also harmful", finding.others, show_stack)
        yield from _listing("harmless", finding.harmless, show_stack)
    if source:
        if source.remedy:
            yield labelled("help", source.remedy)
        rank = f" --rank {source.op.rank}" if finding.world_size > 1 else ""
        yield labelled("next", f"nananalyze show {trace} {source.op.id}{rank}")
        if source.cause not in (*_NOT_BORN_HERE, "compiled-region", "compiled-only", "foreign-kernel"):
            yield text(f"      nananalyze replay {trace}")


def describe_data(data: Data) -> str:
    """Empty where nothing is known."""
    parts = [", ".join(f"`dataset[{index!r}]`" for index in data.samples)]
    if data.batch is not None:
        parts.append(f"{'in ' * bool(data.samples)}batch {data.batch} of epoch {data.epoch}")
    if data.micro_batch is not None:
        parts.append(f"micro-batch {data.micro_batch} of its step")
    return ", ".join(filter(None, parts))


def _path(finding: FirstBad, whole: bool) -> str:
    names = [op.node or op.operator.family for op in finding.path]
    names = [
        name
        for place, name in enumerate(names)
        if not (place and finding.path[place].node and name == names[place - 1])
    ]
    if not whole and len(names) > 2 * _PATH_ENDS_SHOWN + 1:
        names[_PATH_ENDS_SHOWN:-_PATH_ENDS_SHOWN] = [f"({len(names) - 2 * _PATH_ENDS_SHOWN} more)"]
    return " -> ".join(names)


def _noticed_lines(sources: tuple[Source, ...], show_stack: bool) -> Iterator[Text]:
    for source in sources:
        born = f"{source.kind} from {op_at(source.op)} in step {source.op.step}: {source.explanation}"
        yield labelled("noticed", born, "bold yellow")
        if (line := source.op.location) and line.code:
            yield text(f"     {line.code}")
        if source.met:
            yield fact(source.met.text)
        if show_stack:
            yield from stack_lines(source.op.stack)


def _counts(finding: FirstBad) -> Iterator[Text]:
    other = "other " * bool(finding.culprit or finding.noticed)
    if finding.others:
        yield fact(f"{counted(len(finding.others), 'later source')} did harm too (--all lists them)")
    if finding.noticed and finding.verdict == "bad":
        yield fact(f"the program also read {counted(len(finding.noticed), 'value')} of inf or nan (--all lists them)")
    if finding.harmless:
        kinds = " or ".join(dict.fromkeys(source.kind.lstrip("-") for source in finding.harmless))
        kinds = kinds.replace("large", "large values")
        yield fact(f"{counted(len(finding.harmless), f'{other}source')} of {kinds} did no harm (--all lists them)")


def _listing(title: str, sources: tuple[Source, ...], show_stack: bool) -> Iterator[Text]:
    if sources:
        yield text(f"{title}:", "bold")
    for source in sources:
        line = f"  {source.op.id}  {op_at(source.op)}: {source.explanation}"
        line += f" ({source.repeats:,} times)" if source.repeats > 1 else ""
        line += f"; absorbed by {op_at(source.absorbed_by)}" if source.absorbed_by else ""
        yield text(line)
        if show_stack:
            yield from stack_lines(source.op.stack)
