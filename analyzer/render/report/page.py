"""Puts the page together, and makes it smaller until it fits."""

import base64
import hashlib
import json
import math
from importlib.resources import files
from string import Template
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.findings.graph import Graph
from analyzer.findings.report import MOST_OPS, Report
from analyzer.render import graph_dot, graph_picture, graph_words
from analyzer.render.report import sections
from analyzer.render.report.blocks import Block, Budget, paragraph, row, table
from analyzer.render.report.details import Details
from analyzer.render.report.timeline import timeline
from analyzer.words import counted, printable

MOST_BYTES = 5_000_000
_LONGEST_TEXT = 500
_SHRINK, _SMALLEST_SHARE = 0.6, 1e-4


def to_html(report: Report, most_bytes: int = MOST_BYTES) -> tuple[bytes, list[str]]:
    """The page, and what it leaves out."""
    script = "\n".join(_asset(f"{name}.js") for name in ("elements", "charts", "graph", "ops", "report"))
    fixed = {
        "style": _asset("report.css") + _graph_colours(),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "pictures": "".join(f"<template>{_svg(graph)}</template>" for graph in report.graphs.values()),
    }
    share = 1.0
    while share > _SMALLEST_SHARE:
        budget = Budget(share, report.rank)
        data = json.dumps(_plain(_content(report, budget)), allow_nan=False, separators=(",", ":"))
        # No `<` is left, so no text can close the script element that holds the data.
        page = Template(_asset("report.html")).substitute(fixed, data=data.replace("<", "\\u003c")).encode()
        if len(page) < most_bytes:
            return page, budget.left_out
        share *= _SHRINK
    raise AnalysisError(f"the report does not fit in {most_bytes:,} bytes; use `first-bad` and `graph` instead")


def _content(report: Report, budget: Budget) -> dict[str, Any]:
    found, details = report.first_bad, Details(budget)
    styles = {op.id: "carries" for op in found.path if op.rank == report.rank}
    culprit = budget.link(found.culprit.op if found.culprit else None)
    parting = budget.link(report.diff.first.a if report.diff and report.diff.first else None)
    styles.update({op_id: style for op_id, style in ((parting, "parts"), (culprit, "culprit")) if op_id})
    kept = budget.first(report.ops, MOST_OPS, "ops (those nearest the finding are kept)", "ops", report.op_count)
    ops = [details.op(op, styles.get(op.id, "")) for op in sorted(kept, key=lambda op: (op.step, op.index))]
    graphs = [_graph(title, graph, details) for title, graph in report.graphs.items()]
    setup = budget.first(list(report.setup.items()), 60, "facts of the set-up", "info")
    parts = {
        "Finding": sections.finding(report, budget),
        "Diff": sections.comparison(report.diff, report, budget) if report.diff else [],
        "Graph": [{"type": "graphs", "graphs": graphs}] if graphs else [],
        "Timeline": timeline(report.timeline, budget),
        "Gradients": sections.gradients(report.grads, budget),
        "Ops": [{"type": "ops", "total": report.op_count}],
    }
    if found.world_size > 1:
        budget.left_out.append(f"the graphs, timeline, gradients and ops of every rank but {report.rank}; see `--rank`")
    parts["About"] = [
        *(paragraph(what, "warn", "left out") for what in budget.left_out),
        paragraph(
            f"Text is cut at {_LONGEST_TEXT} characters, and an op's longer lists of tensors are shortened.", "faint"
        ),
        *table("Set-up", ("", ""), (row(name, str(fact)) for name, fact in setup), closed=True),
    ]
    return {
        "verdict": report.verdict,
        "headline": report.headline,
        "subtitle": f"{report.path}: {counted(found.steps, 'step')}, {counted(found.ops, 'op')}",
        "subject": culprit or parting,
        "sections": [{"title": title, "blocks": blocks} for title, blocks in parts.items() if blocks],
        "ops": ops,
        **details.shared(),
    }


def _graph(title: str, graph: Graph, details: Details) -> Block:
    marked = (at for at, box in enumerate(graph.boxes) if box.parts or box.status == "culprit")
    return {
        "title": title,
        "caption": "; ".join([graph_words.caption(graph), *graph.remarks]),
        "legend": graph_dot.legend(graph),
        "boxes": [details.box(box, graph) for box in graph.boxes],
        "focus": next(marked, None),
    }


def _plain(item: Any) -> Any:
    """Strict JSON, with text made short and printable."""
    if isinstance(item, str):
        return printable(item if len(item) <= _LONGEST_TEXT else f"{item[:_LONGEST_TEXT]}…")
    if isinstance(item, float):
        return float(f"{item:.6g}") if math.isfinite(item) else str(float(item))
    if isinstance(item, dict):
        return {key: _plain(content) for key, content in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(content) for content in item]
    return item


def _svg(graph: Graph) -> str:
    picture = graph_picture.draw(graph, "svg", heading=False).decode()
    return picture[picture.index("<svg") :]


def _graph_colours() -> str:
    """Points the picture's fixed colours at the theme's."""
    return "".join(
        f'[fill="{colour}"]{{fill:var(--{name})}}[stroke="{colour}"]{{stroke:var(--{name})}}'
        for name, colour in graph_dot.THEMED.items()
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
