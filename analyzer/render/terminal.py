"""Pieces that terminal answers share. Nothing here reads markup, so text from a trace stays text."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from analyzer.reading.model import Frame, Op
from analyzer.words import place, printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means a finding."""
        raise BrokenPipeError


def make_console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")  # an ASCII-only locale must not stop the answer
    return _Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width())


def width() -> int:
    return shutil.get_terminal_size((160, 0)).columns


def drawable(glyphs: str, plain: str) -> str:
    """`glyphs`, or `plain` where the terminal's encoding lacks any of them."""
    encoding = sys.stdout.encoding or "ascii"
    return glyphs if glyphs.encode(encoding, "replace").decode(encoding) == glyphs else plain


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def labelled(label: str, content: str, style: str = "bold cyan") -> Text:
    """`help: clamp the divisor`"""
    return Text.assemble((f"{label}: ", style), text(content))


def fact(content: str) -> Text:
    return Text.assemble(("   = ", "bold blue"), text(content))


def source_lines(frame: Frame | None, module: str | None = None, arrow: str = "-->") -> list[Text]:
    if frame is None:
        return []
    where = f"{place(frame)} in {frame.function}" + (f" (module `{module}`)" if module else "")
    lines = [Text.assemble((f"  {arrow} ", "bold blue"), text(where))]
    if frame.code:
        margin = f"{frame.line:>2} |"
        blank = Text("|".rjust(len(margin)), style="bold blue")
        lines += [blank, Text.assemble((margin, "bold blue"), "     ", text(frame.code, "bold")), blank]
    return lines


def op_source_lines(op: Op) -> list[Text]:
    """The user's line, and the library's where the op ran inside one."""
    return source_lines(op.location, op.module) + source_lines(op.library_location, arrow=":::")


def stack_lines(stack: Sequence[Frame]) -> Iterable[Text]:
    for frame in stack:
        style = "" if frame.origin == "user" else "dim"
        where = f'File "{frame.file}", line {frame.line}' if frame.cell is None else place(frame)
        yield text(f"  {where}, in {frame.function}", style)
        if frame.code:
            yield text(f"    {frame.code}", style)


def gap_lines(gaps: Sequence[str]) -> list[Text]:
    return [labelled("gap", gap, "bold yellow") for gap in gaps]


def print_lines(console: Console, lines: Iterable[Text]) -> None:
    for line in lines:
        console.print(line)
