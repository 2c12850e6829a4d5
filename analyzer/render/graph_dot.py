"""A graph as DOT. Every mark is a colour, a shape or border, and a word."""

import html
import re
from dataclasses import dataclass

import graphviz

from analyzer.findings.graph import Box, Graph
from analyzer.render import graph_words as words
from analyzer.words import form, place, printable

INK, FAINT, LINE, PAPER, FOLD = "#1f2430", "#5b6472", "#8a93a3", "#ffffff", "#eef1f6"
RED, ON_RED, PALE_RED, RED_LINE, RED_INK = "#c4161c", "#fffefe", "#fde8e6", "#d9827b", "#9a2a24"
BLUE, PALE_BLUE, GOLD, PURPLE, PALE_PURPLE = "#3f72b5", "#e8f1fc", "#ffe27a", "#6b3fc4", "#eee6ff"
ON_GOLD = "#2b2300"
THEMED = {  # by their names in the report's style sheet
    "ink": INK,
    "faint": FAINT,
    "line": LINE,
    "paper": PAPER,
    "fold": FOLD,
    "pale-red": PALE_RED,
    "red-line": RED_LINE,
    "red-ink": RED_INK,
    "blue": BLUE,
    "pale-blue": PALE_BLUE,
    "purple": PURPLE,
    "pale-purple": PALE_PURPLE,
}
_FONT, _CODE_FONT = "Helvetica", "Courier"
_LINE_LENGTH, _HEADLINE_LENGTH, _NAMES_SHOWN = 76, 140, 3
_NOT_XML = re.compile("[\t\ufffe\uffff]")


@dataclass(frozen=True)
class _Look:
    fill: str
    border: str
    width: float = 1
    ink: str = INK
    faint: str = FAINT
    accent: str = INK


def to_dot(graph: Graph, *, heading: bool = True) -> str:
    """Box `i` has the SVG id `box-i`."""
    dot = graphviz.Digraph("nananalyze")
    dot.attr(bgcolor=PAPER, fontname=_FONT, fontcolor=INK, nodesep="0.25", ranksep="0.28", pad="0.2")
    if heading:
        dot.attr(label=_heading(graph), labelloc="t", labeljust="l")
    dot.attr("node", fontname=_FONT, fontsize="10", margin="0.12,0.07", height="0.3")
    dot.attr("edge", color=LINE, arrowsize="0.7")
    for index, box in enumerate(graph.boxes):
        look = _look(box)
        colours = {"fillcolor": look.fill, "color": look.border, "penwidth": str(look.width)}
        dot.node(f"b{index}", _label(box, graph, look), id=f"box-{index}", **_outline(box), **colours)
    for link in graph.links:
        bad = {"color": RED_LINE, "penwidth": "2.4", "weight": "4"} if link.carries else {}
        dot.edge(f"b{link.source}", f"b{link.target}", **bad)
    return str(dot.source)


def legend(graph: Graph) -> list[tuple[str, str, str]]:
    """The fill, ink and meaning of each mark that this graph uses."""
    boxes, bad = graph.boxes, words.badness(graph)
    statuses = {box.status for box in boxes}
    entries = [
        ("culprit" in statuses, RED, ON_RED, "culprit"),
        ("carries" in statuses, PALE_RED, RED_INK, f"! carries its {bad} (thick arrows)"),
        ("holds" in statuses, PAPER, FAINT, f"dashed: {words.other_badness(graph)}"),
        (any(box.parts for box in boxes), PALE_PURPLE, PURPLE, "double border: the runs part"),
        (any(box.names for box in boxes), GOLD, ON_GOLD, "“named by you”"),
        (any(box.kind == "leaf" for box in boxes), PALE_BLUE, INK, "square: leaf tensor"),
        (any(box.kind == "fold" for box in boxes), FOLD, INK, "3-D: folded"),
    ]
    return [(fill, ink, meaning) for used, fill, ink, meaning in entries if used]


def _look(box: Box) -> _Look:
    if box.status == "culprit":
        return _Look(RED, PURPLE if box.parts else RED, 2, ON_RED, ON_RED, ON_RED)
    if box.parts:
        return _Look(PALE_PURPLE, PURPLE, 2, accent=PURPLE)
    width = 2.5 if box.chosen else 1
    if box.status == "carries":
        return _Look(PALE_RED, INK if box.chosen else RED_LINE, width, accent=RED_INK)
    if box.kind == "leaf":
        return _Look(PALE_BLUE, BLUE)
    return _Look(FOLD if box.kind == "fold" else PAPER, INK if box.chosen else LINE, width)


def _outline(box: Box) -> dict[str, str]:
    shape = {"fold": "box3d", "harm": "note", "outside": "ellipse"}.get(box.kind, "box")
    styles = ["filled", *["rounded"] * (box.kind == "op"), *["dashed"] * (box.status == "holds")]
    return {"shape": shape, "style": ",".join(styles), **({"peripheries": "2"} if box.parts else {})}


def _label(box: Box, graph: Graph, look: _Look) -> str:
    marked = box.status == "culprit" or box.parts or box.chosen
    rows = [
        _row(tag.upper() if marked else tag, look.accent, 11 if marked else 9, bold=True) for tag in words.tags(box)
    ]
    names = [f"“{name}”" for name in box.names[:_NAMES_SHOWN]] + ["…"] * (len(box.names) > _NAMES_SHOWN)
    if names:
        rows.append(_row(" ".join(names), ON_GOLD, 12, bold=True, fill=GOLD))
    if box.kind != "leaf" or not names:
        rows.append(_row(box.title, look.ink, 16 if marked else 11, bold=True))
    rows.append(_row(words.where(box, graph), look.faint, 11 if marked else 9))
    if marked and box.location:
        rows.append(_row(box.location.code, look.ink, 11, bold=True, font=_CODE_FONT))
    inner = box.op.library_location if marked and box.op else None
    if inner and inner.origin == "library":
        rows += [_row(place(inner), look.faint, 11), _row(inner.code, look.ink, 11, bold=True, font=_CODE_FONT)]
    if box.kind == "leaf" and graph.backward:
        rows.append(_row(form(box.leaves[0].value), look.faint, 9))
    elif box.kind != "leaf" and box.leaf_count == len(box.leaves):
        shapes = [f"{words.short_name(leaf, box)} {list(leaf.value.shape)}" for leaf in box.leaves]
        step = 2 if all(len(shape) < _LINE_LENGTH // 2 for shape in shapes) else 1
        lines = (", ".join(shapes[at : at + step]) for at in range(0, len(shapes), step))
        rows += [_row(line, look.ink if marked else BLUE, 9) for line in lines]
    carried = box.status == "carries"
    rows.append(
        _row("! " * carried + words.result(box, graph), RED_INK if carried else look.faint, 11 if marked else 9)
    )
    return _table(rows)


def _heading(graph: Graph) -> str:
    lines = [words.caption(graph), *graph.remarks, *(f"gap: {gap}" for gap in graph.gaps[:3])]
    rows = [_row(graph.headline.replace("`", ""), INK, 15, bold=True, length=_HEADLINE_LENGTH)]
    rows += [_row(line.replace("`", ""), FAINT, 10, length=_HEADLINE_LENGTH) for line in lines]
    cells = "".join(
        f'<td bgcolor="{fill}" border="1" color="{LINE}" cellpadding="3">{_text(meaning, ink, 9)}</td>'
        for fill, ink, meaning in legend(graph)
    )
    if cells:
        rows.append(f'<tr><td align="left"><table border="0" cellspacing="4"><tr>{cells}</tr></table></td></tr>')
    return _table(rows)


def _table(rows: list[str]) -> str:
    return f'<<table border="0" cellspacing="0" cellpadding="1">{"".join(rows)}</table>>'


def _row(
    content: str,
    colour: str,
    size: int,
    *,
    bold: bool = False,
    fill: str | None = None,
    font: str = _FONT,
    length: int = _LINE_LENGTH,
) -> str:
    if not content.strip():
        return ""
    background = f' bgcolor="{fill}"' if fill else ""
    # A browser's font is seldom as wide as the one measured here, which would leave centred lines ragged.
    return f'<tr><td align="left"{background}>{_text(_shortened(content, length), colour, size, bold, font)}</td></tr>'


def _shortened(content: str, length: int) -> str:
    return content if len(content) <= length else f"{content[: length // 2]}…{content[-(length // 2 - 1) :]}"


def _text(content: str, colour: str, size: int, bold: bool = False, font: str = _FONT) -> str:
    # Graphviz expands \N, \G and the like even in an HTML label.
    escaped = html.escape(_NOT_XML.sub(" ", printable(content))).replace("\\", "\\\\")
    body = f"<b>{escaped}</b>" if bold else escaped
    return f'<font face="{font}" color="{colour}" point-size="{size}">{body}</font>'
