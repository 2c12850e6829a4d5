"""Lays a graph out, with the Graphviz inside pygraphviz's wheel."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from analyzer.errors import AnalysisError
from analyzer.findings.graph import Graph
from analyzer.findings.graph.build import FEWER_BOXES
from analyzer.render.graph_dot import to_dot

MOST_BOXES = 1_500
_MOST_CROSSINGS = 20_000  # of a row by an arrow: each is one more node to place, and the time grows faster than that
_PNG_DPI, _PNG_MOST_PIXELS, _PNG_LONGEST_SIDE = 130, 40e6, 30_000
_POINTS_PER_INCH, _READABLE_DPI = 72, 50


def draw(graph: Graph, picture_format: str, *, heading: bool = True) -> bytes:
    """`picture_format` is "svg", "png" or "pdf"."""
    import pygraphviz

    if len(graph.boxes) > MOST_BOXES or _crossings(graph) > _MOST_CROSSINGS:
        size = f"{len(graph.boxes):,} boxes and {len(graph.links):,} arrows"
        raise AnalysisError(f"{size} are too many to lay out; {FEWER_BOXES}")
    picture = pygraphviz.AGraph(string=to_dot(graph, heading=heading))
    with _quiet_native_code():
        if picture_format == "png":
            picture.layout(prog="dot")
            picture.graph_attr["dpi"] = _dpi(picture.graph_attr["bb"])
        return bytes(picture.draw(format=picture_format, prog="dot"))


def _crossings(graph: Graph) -> int:
    """How many rows the arrows span in all, with each box as near its last source as it can be."""
    spans = sorted((max(link.source, link.target), min(link.source, link.target)) for link in graph.links)
    rows: dict[int, int] = {}
    for later, earlier in spans:
        rows[later] = max(rows.get(later, 0), rows.get(earlier, 0) + 1)
    for later, earlier in spans:
        rows.setdefault(earlier, rows[later] - 1)  # a leaf sits just above its first reader
    return sum(abs(rows[later] - rows[earlier]) for later, earlier in spans)


def _dpi(bounds: str) -> int:
    width, height = (float(points) / _POINTS_PER_INCH + 1 for points in bounds.split(",")[2:])
    dpi = min(_PNG_DPI, math.sqrt(_PNG_MOST_PIXELS / (width * height)), _PNG_LONGEST_SIDE / max(width, height))
    if dpi < _READABLE_DPI:
        raise AnalysisError("this graph is too large to read as a PNG; write an .svg, or use --module NAME")
    return int(dpi)


@contextmanager
def _quiet_native_code() -> Iterator[None]:
    """The wheel's Fontconfig complains on descriptor 2 about a system configuration that is newer than it is."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
