"""Findings as IPython shows them: the terminal's lines, as plain text and as HTML, and a graph as a picture."""

import base64
import html
import io
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from analyzer.errors import AnalysisError
from analyzer.findings.diff import Diff
from analyzer.findings.first_bad import FirstBad
from analyzer.findings.grads import Grads
from analyzer.findings.graph import Graph
from analyzer.findings.info import Info
from analyzer.findings.replay import Replay
from analyzer.findings.show import OpDetails
from analyzer.findings.timeline import Timeline
from analyzer.words import printable

# By their names, so that opening a trace loads none of them.
_RENDERERS = {
    FirstBad: "first_bad",
    Diff: "diff",
    Grads: "grads",
    Graph: "graph",
    Info: "info",
    OpDetails: "show",
    Replay: "replay",
    Timeline: "timeline",
}
# A page does not tell its theme, so plain text inherits its colour, and the rest can be read on white and on black.
_GREY = (128, 128, 128)
_HUES = [(226, 62, 62), (30, 150, 72), (184, 122, 0), (62, 126, 226), (176, 86, 206), (16, 144, 164)]
_THEME = TerminalTheme(background=_GREY, foreground=_GREY, normal=[_GREY, *_HUES, _GREY])
# Some pages give `pre` their body's font, and break its lines inside words.
_BLOCK = (
    "<pre style=\"font: 13px/1.2 Menlo, Consolas, 'DejaVu Sans Mono', monospace; white-space: {wrap}; "
    'word-break: normal; overflow-x: auto; margin: 6px 0">{{code}}</pre>'
)


def teach_findings_to_display() -> None:
    """IPython looks for these methods on the findings, whose own layer may import no renderer."""
    methods: dict[str, Callable[..., object]] = {"_repr_pretty_": _print_plainly, "_repr_html_": to_html}
    for kind in _RENDERERS:
        for name, method in methods.items():
            setattr(kind, name, method)


def to_html(finding: object) -> str:
    if isinstance(finding, Graph):
        return _picture(finding)
    return lines_to_html(_lines(finding), wrap=not isinstance(finding, Timeline))


def lines_to_html(lines: Iterable[Text], *, wrap: bool = True) -> str:
    console = Console(file=io.StringIO(), record=True, force_jupyter=False, soft_wrap=True)
    console.print(Text("\n").join(lines), end="")
    block = _BLOCK.format(wrap="pre-wrap" if wrap else "pre")
    return console.export_html(theme=_THEME, code_format=block, inline_styles=True)


def lines_to_text(lines: Iterable[Text]) -> str:
    return "\n".join(line.plain for line in lines)


def _print_plainly(finding: object, printer: Any, is_cycle: bool) -> None:
    printer.text(lines_to_text(_lines(finding)))


def _lines(finding: object) -> Iterable[Text]:
    to_lines: Callable[..., Iterable[Text]] = import_module(f"analyzer.render.{_RENDERERS[type(finding)]}").to_lines
    return to_lines(finding, finding.trace) if isinstance(finding, FirstBad) else to_lines(finding)


def _picture(graph: Graph) -> str:
    """As an image, which can run no script and whose ids meet no other graph's. One too large stays a tree."""
    from analyzer.render.graph_picture import draw

    try:
        picture = base64.b64encode(draw(graph, "svg")).decode()
    except AnalysisError:
        return lines_to_html(_lines(graph), wrap=False)
    description = html.escape(printable(graph.headline))
    return f'<img src="data:image/svg+xml;base64,{picture}" alt="{description}" style="max-width: 100%">'
