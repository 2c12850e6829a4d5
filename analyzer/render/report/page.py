"""Puts the page together, and makes it smaller until it fits."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.findings.graph import Graph
from analyzer.findings.report import MOST_OPS, Picture, Report
from analyzer.reading.model import Op
from analyzer.render import graph_dot, graph_picture, graph_words
from analyzer.render.report import sections
from analyzer.render.report.blocks import Block, Budget, paragraph, row, table
from analyzer.render.report.details import Details
from analyzer.render.report.finding import finding
from analyzer.render.report.timeline import timeline
from analyzer.words import counted, printable

MOST_BYTES = 5_000_000
_LONGEST_TEXT = 500
_SHRINK, _SMALLEST_SHARE = 0.6, 1e-4
_SCRIPTS = ("elements", "address", "details", "plot", "charts", "viewport", "graph", "ops", "report")
_NOT_DRAWN = re.compile(r"<!--.*?-->|<title>.*?</title>|(?<=>)\n")


def to_html(report: Report, most_bytes: int = MOST_BYTES) -> tuple[bytes, list[str]]:
    """The page, and what it leaves out."""
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    fixed = {
        "style": _asset("report.css") + _graph_colours(),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    drawings = [f"<template>{_svg(picture.graph)}</template>" for picture in report.pictures]
    share = 1.0
    while share > _SMALLEST_SHARE:
        budget = Budget(share, report.rank)
        pictures = _pictures(report.pictures, budget)
        data = json.dumps(_plain(_content(report, pictures, budget)), allow_nan=False, separators=(",", ":"))
        # No `<` is left, so no text can close the script element that holds the data.
        varying = {"data": data.replace("<", "\\u003c"), "pictures": "".join(drawings[: len(pictures)])}
        page = Template(_asset("report.html")).substitute(fixed | varying).encode()
        if len(page) < most_bytes:
            return page, budget.left_out
        share *= _SHRINK
    raise AnalysisError(f"the report does not fit in {most_bytes:,} bytes; use `first-bad` and `graph` instead")


def _pictures(pictures: Sequence[Picture], budget: Budget) -> Sequence[Picture]:
    whole = sum(picture.opens is None for picture in pictures)
    kept = pictures[: whole + budget.allowed(len(pictures) - whole)]
    folds = sum(box.kind == "fold" for picture in kept for box in picture.graph.boxes)
    if closed := folds - (len(kept) - whole):
        budget.left_out.append(f"the graphs inside {closed:,} of {folds:,} folds; see `nananalyze graph --module`")
    return kept


def _content(report: Report, pictures: Sequence[Picture], budget: Budget) -> dict[str, Any]:
    found, details = report.first_bad, Details(budget)
    culprit = found.culprit.op if found.culprit else None
    parting = report.diff.first.a if report.diff and report.diff.first else None
    subject = (
        budget.link(culprit) or budget.link(parting) or budget.link(found.noticed[0].op if found.noticed else None)
    )
    graphs = [_graph(picture, details, culprit) for picture in pictures]
    parts = {
        "Finding": finding(report, budget),
        "Diff": sections.comparison(report.diff, report, budget) if report.diff else [],
        "Graph": [{"type": "graphs"}] if graphs else [],
        "Timeline": timeline(report.timeline, culprit, budget),
        "Gradients": sections.gradients(report.grads, budget),
        "Ops": [{"type": "ops", "total": report.op_count}],
    }
    ops = _ops(report, details, budget)  # last, when every link is known
    parts["About"] = _about(report, budget)
    return {
        "verdict": report.verdict,
        "headline": report.headline,
        "subtitle": f"{report.path}: {counted(found.ops, 'op')} recorded in {counted(found.steps, 'step')}",
        "subject": subject,
        "sections": [{"title": title, "blocks": blocks} for title, blocks in parts.items() if blocks],
        "graphs": graphs,
        "ops": ops,
        **details.shared(),
    }


def _ops(report: Report, details: Details, budget: Budget) -> list[Block]:
    kept = budget.linked.union(list(report.ops)[: budget.allowed(MOST_OPS)])
    if missing := report.op_count - len(kept):
        what = "ops (those that lead up to the finding are kept)"
        budget.left_out.append(f"{missing:,} of {report.op_count:,} {what}; see `nananalyze ops`")
    entries = sorted((report.ops[op_id] for op_id in kept), key=lambda entry: (entry.op.step, entry.op.index))
    return list(map(details.op, entries))


def _about(report: Report, budget: Budget) -> list[Block]:
    setup = budget.first(list(report.setup.items()), 60, "facts of the set-up", "info")
    if report.first_bad.world_size > 1:
        budget.left_out.append(f"the graphs, timeline, gradients and ops of every rank but {report.rank}; see `--rank`")
    cut = f"Text is cut at {_LONGEST_TEXT} characters, and an op's longer lists of tensors are shortened."
    return [
        *(paragraph(what, "warn", "left out") for what in budget.left_out),
        paragraph(cut, "faint"),
        *table("Set-up", ("", ""), (row(name, str(fact)) for name, fact in setup), closed=True),
    ]


def _graph(picture: Picture, details: Details, culprit: Op | None) -> Block:
    graph = picture.graph
    marked = (at for at, box in enumerate(graph.boxes) if box.parts or box.status == "culprit")
    return {
        "title": picture.title,
        "opens": picture.opens,
        "caption": "; ".join([graph_words.caption(graph), *graph.remarks]),
        "legend": graph_dot.legend(graph),
        "boxes": [details.box(picture, at, culprit) for at in range(len(graph.boxes))],
        "focus": next(marked, None),
    }


def _plain(item: Any) -> Any:
    """Strict JSON, with text made short and printable."""
    if isinstance(item, str):
        return printable(item if len(item) <= _LONGEST_TEXT else f"{item[:_LONGEST_TEXT]}…")
    if isinstance(item, float):
        return float(f"{item:.7g}") if math.isfinite(item) else str(float(item))
    if isinstance(item, dict):
        return {key: _plain(content) for key, content in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(content) for content in item]
    return item


def _svg(graph: Graph) -> str:
    picture = graph_picture.draw(graph, "svg", heading=False).decode()
    return _NOT_DRAWN.sub("", picture[picture.index("<svg") :])


def _graph_colours() -> str:
    """Points the picture's fixed colours at the theme's."""
    return "".join(
        f'[fill="{colour}"]{{fill:var(--{name})}}[stroke="{colour}"]{{stroke:var(--{name})}}'
        for name, colour in graph_dot.THEMED.items()
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
