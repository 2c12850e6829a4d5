"""`replay` in the terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from rich.text import Text

from analyzer.findings.replay import Replay, Result
from analyzer.findings.replay.compare import counts_text, judged_outputs
from analyzer.render.json_output import dumps, op_json
from analyzer.render.tables import table
from analyzer.render.terminal import fact, gap_lines, labelled, op_source_lines, text
from analyzer.words import contents, number

_HEADLINES = {
    True: ("reproduced", "bold green"),
    False: ("not reproduced", "bold red"),
    None: ("cannot tell", "bold yellow"),
}


def to_json(found: Replay) -> str:
    answer = {
        "reproduced": found.reproduced,
        "reason": found.reason,
        "cured_by": found.cured_by,
        "op": op_json(found.op),
        "attempts": [asdict(attempt) for attempt in found.attempts],
        "remarks": found.remarks,
    }
    return dumps(answer, ops=1, gaps=found.gaps)


def to_lines(found: Replay) -> Iterator[Text]:
    op = found.op
    headline, style = _HEADLINES[found.reproduced] if found.attempts else ("not replayed", "bold yellow")
    inside = f" in `{op.node}`" if op.node else ""
    yield text(f"{headline}: `{op.operator.short_name}`{inside}, op {op.id}, {op.phase}", style)
    yield from op_source_lines(op)
    yield fact(found.reason)
    if any(attempt.outputs for attempt in found.attempts):
        yield from table(("run", "output", "dtype", "holds"), list(_rows(found)))
    if found.cured_by:
        yield labelled("help", f"computing this op in {found.cured_by} cures it")
    yield from (labelled("note", remark) for remark in found.remarks)
    yield from gap_lines(found.gaps)


def _rows(found: Replay) -> Iterator[tuple[str, ...]]:
    """The outputs that were not finite; failing that, the first few."""
    outputs = judged_outputs(found.op)
    shown = ([position for position, value in enumerate(outputs) if value.kinds] or range(len(outputs)))[:3]
    yield from (("in the trace", str(at), outputs[at].dtype, contents(outputs[at])) for at in shown)
    for attempt in found.attempts:
        run = "again" if attempt.precision == "recorded" else f"in {attempt.precision}"
        if attempt.error:
            yield run, "", "", f"cannot run: {attempt.error}"
        results = ((at, attempt.outputs[at]) for at in shown if at < len(attempt.outputs))
        yield from ((run, str(at), result.dtype, _contents(result)) for at, result in results)


def _contents(result: Result) -> str:
    parts = [counts_text(result.counts)] if any(result.counts) else []
    if result.min <= result.max:
        parts.append(number(result.min) + (f" to {number(result.max)}" if result.min < result.max else ""))
    return ", ".join(parts) or "empty"
