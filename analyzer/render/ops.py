"""`ops` as a table, as CSV and as JSON."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TextIO

from rich.text import Text

from analyzer.findings.ops import OpLog
from analyzer.reading.model import Op, Value
from analyzer.render.json_output import dumps, op_json
from analyzer.render.tables import table
from analyzer.render.terminal import gap_lines, text
from analyzer.words import contents, counted, form, place, printable

_ROWS_SHOWN = 200
_STATISTICS = ("nan", "pos_inf", "neg_inf", "zero", "min", "max", "mean", "rms")
_OP_COLUMNS = ("id", "step", "rank", "phase", "op", "node", "module", "file", "line", "code")
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_json(log: OpLog, limit: int | None = None) -> str:
    answer = {"matched": len(log), "matches": [op_json(op) for op in islice(log, limit)]}
    return dumps(answer, ops=log.trace.op_count, gaps=log.trace.gaps)


def to_lines(log: OpLog, limit: int | None = None) -> Iterator[Text]:
    shown = list(islice(log, limit or _ROWS_SHOWN))
    if shown:
        styles = ["red" if any(value.kinds for value in op.outputs) else "" for op in shown]
        header = ("id", "phase", "op", "module", "line", "output", "holds")
        yield from table(header, [_row(op) for op in shown], styles=styles)
    cut = f"; the first {len(shown):,} are shown (--limit and --csv give more)" if len(shown) < len(log) else ""
    yield text(f"{len(log):,} of {counted(log.trace.op_count, 'op')} matched{cut}", "dim")
    yield from gap_lines(log.trace.gaps)


def _row(op: Op) -> tuple[str, ...]:
    name = op.operator.short_name + (f" in {op.node}" if op.node else "") + " (re-run)" * op.is_rerun
    start = (op.id, op.phase, name, op.module or "", place(op.location) if op.location else "")
    if not op.outputs:
        return (*start, "", "")
    worst = max(op.outputs, key=lambda value: bool(value.kinds))
    more = f" +{len(op.outputs) - 1}" if len(op.outputs) > 1 else ""
    return (*start, form(worst) + more, contents(worst))


def write_csv(log: OpLog, stream: TextIO, limit: int | None = None) -> None:
    """One row for each output, or one for an op that has none."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow((*_OP_COLUMNS, "output", "dtype", "shape", *_STATISTICS))
    for op in islice(log, limit):
        frame = op.location
        where = (frame.file, frame.line, frame.code) if frame else (None, None, None)
        start = (op.id, op.step, op.rank, op.phase, op.name, op.node, op.module, *where)
        ends = [(position, *_value_cells(value)) for position, value in enumerate(op.outputs)]
        writer.writerows(map(_cell, start + end) for end in ends or [(None,) * (3 + len(_STATISTICS))])


def _value_cells(value: Value) -> Sequence[object]:
    return value.dtype, str(list(value.shape)), *(getattr(value.summary, name, None) for name in _STATISTICS)


def _cell(content: object) -> object:
    """A spreadsheet would run text that looks like a formula; a leading quote keeps it text."""
    if not isinstance(content, str):
        return content
    shown = printable(content).replace("\t", " ")
    return f"'{shown}" if shown.lstrip().startswith(_FORMULA_STARTS) else shown
