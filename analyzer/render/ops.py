"""`ops` as a table, as CSV and as JSON."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from rich.text import Text

from analyzer.findings.op_table import STATISTICS, blocks
from analyzer.findings.ops import OpLog
from analyzer.reading.model import Op
from analyzer.render.json_output import dumps, op_json
from analyzer.render.tables import table
from analyzer.render.terminal import gap_lines, text
from analyzer.words import contents, counted, form, place, printable
from recorder.tracefile.schema import NO_ROW

_ROWS_SHOWN = 200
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
    stream.write(_cells(*_OP_COLUMNS, "output", "dtype", "shape", *STATISTICS) + "\n")
    sites, layouts = dict[tuple[int, ...], str](), {NO_ROW: ","}
    numbers, blank = ",".join(["%r"] * len(STATISTICS)), "," * (len(STATISTICS) - 1)
    for block in blocks(log, limit):
        sites |= {site: _site_cells(op) for site, op in block.new_sites.items()}
        layouts |= {key: _cells(each.dtype, str(list(each.shape))) for key, each in block.new_layouts.items()}
        rows = zip(block.indices, block.sites, block.outputs, block.layouts, block.statistics, strict=True)
        lines = [
            f"{block.step}:{index},{block.step},{sites[site]},{'' if output == NO_ROW else output},{layouts[layout]},"
            f"{numbers % statistics if statistics else blank}\n"
            for index, site, output, layout, statistics in rows
        ]
        stream.write("".join(lines))


def _site_cells(op: Op) -> str:
    frame = op.location
    where = (frame.file, frame.line, frame.code) if frame else (None, None, None)
    return _cells(op.rank, op.phase, op.name, op.node, op.module, *where)


def _cells(*contents: object) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(map(_cell, contents))
    return line.getvalue()


def _cell(content: object) -> object:
    """A spreadsheet would run text that looks like a formula; a leading quote keeps it text."""
    if not isinstance(content, str):
        return content
    shown = printable(content).replace("\t", " ")
    return f"'{shown}" if shown.lstrip().startswith(_FORMULA_STARTS) else shown
