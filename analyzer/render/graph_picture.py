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
# Each row that an arrow crosses is one more node to place, and a full layout's time grows with about their cube.
_MOST_CROSSINGS, _MOST_CROSSINGS_WITH_CARE = 8_000, 800
_HASTY_LAYOUT = {"nslimit": "0.2", "mclimit": "0.2", "splines": "line"}
_PNG_DPI, _PNG_MOST_PIXELS, _PNG_LONGEST_SIDE = 130, 40e6, 30_000
_POINTS_PER_INCH, _READABLE_DPI = 72, 50


def draw(graph: Graph, picture_format: str, *, heading: bool = True) -> bytes:
    """`picture_format` is "svg", "png" or "pdf"."""
    import pygraphviz

    crossings = _crossings(graph)
    if len(graph.boxes) > MOST_BOXES or crossings > _MOST_CROSSINGS:
        size = f"{len(graph.boxes):,} boxes and {len(graph.links):,} arrows"
        raise AnalysisError(f"{size} are too many to lay out; {FEWER_BOXES}")
    picture = pygraphviz.AGraph(string=to_dot(graph, heading=heading))
    if crossings > _MOST_CROSSINGS_WITH_CARE:
        picture.graph_attr.update(_HASTY_LAYOUT)
    with _quiet_native_code():
        if picture_format == "png":
            picture.layout(prog="dot")
            picture.graph_attr["dpi"] = _dpi(picture.graph_attr["bb"])
        return bytes(picture.draw(format=picture_format, prog="dot"))


def _crossings(graph: Graph) -> int:
    """About how many rows the arrows cross in all: boxes go as high as they can, then down to their first reader."""
    spans = sorted((max(link.source, link.target), min(link.source, link.target)) for link in graph.links)
    rows = [0] * len(graph.boxes)
    readers: dict[int, list[int]] = {}
    for later, earlier in spans:
        rows[later] = max(rows[later], rows[earlier] + 1)
        readers.setdefault(earlier, []).append(later)
    for box in sorted(readers, reverse=True):
        rows[box] = min(rows[reader] for reader in readers[box]) - 1
    return sum(rows[later] - rows[earlier] - 1 for later, earlier in spans)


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
