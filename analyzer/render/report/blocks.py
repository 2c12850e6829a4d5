"""The blocks that report.js knows how to show, and the budget that keeps their lists short."""

from collections.abc import Iterable, Sequence
from textwrap import dedent
from typing import Any, TypeVar

from analyzer.reading.model import Frame, Op
from analyzer.words import number, place

Block = dict[str, Any]
Item = TypeVar("Item")
_LINES_BEFORE, _LINES_AFTER = 6, 3


class Budget:
    """Every list in the report passes through `first`, which keeps count of what it cut."""

    def __init__(self, share: float, rank: int) -> None:
        self.left_out: list[str] = []
        self.linked: set[str] = set()  # the ids of the ops that the page must hold
        self._share = share
        self._rank = rank

    def allowed(self, most: int) -> int:
        return max(1, int(most * self._share))

    def first(self, items: Sequence[Item], most: int, what: str, command: str, total: int = 0) -> Sequence[Item]:
        kept, total = items[: self.allowed(most)], total or len(items)
        if len(kept) < total:
            self.left_out.append(f"{total - len(kept):,} of {total:,} {what}; see `nananalyze {command}`")
        return kept

    def link(self, op: Op | None) -> str | None:
        """Op ids repeat across ranks, and the page holds the ops of one."""
        return self.link_id(op.id) if op and op.rank == self._rank else None

    def link_id(self, op_id: str) -> str:
        self.linked.add(op_id)
        return op_id


def paragraph(text: str, style: str = "", label: str = "", op: str | None = None) -> Block:
    return {"type": "paragraph", "text": text, "style": style, "label": label, "op": op}


def row(*cells: str, op: str | None = None, style: str = "") -> Block:
    return {"cells": cells, "op": op, "style": style}


def table(title: str, columns: Sequence[str], rows: Iterable[Block], *, closed: bool = False) -> list[Block]:
    """Nothing, if there are no rows."""
    listed = list(rows)
    return [{"type": "table", "title": title, "columns": columns, "rows": listed, "closed": closed}] if listed else []


def source(op: Op, files: dict[str, dict[int, str]], style: str) -> list[Block]:
    """The user's line and the library's."""
    return [quote(frame, files, style) for frame in (op.location, op.library_location) if frame]


def quote(frame: Frame, files: dict[str, dict[int, str]], style: str) -> Block:
    """A line among its neighbours."""
    known = {frame.line: frame.code, **files.get(frame.file, {})}
    numbers = [at for at in range(frame.line - _LINES_BEFORE, frame.line + _LINES_AFTER + 1) if at in known]
    texts = dedent("\n".join(known[at].rstrip("\r").expandtabs(4).replace("\n", " ") for at in numbers)).split("\n")
    lines, title = list(zip(numbers, texts, strict=True)), f"{place(frame)} in {frame.function}"
    return {"type": "source", "title": title, "lines": lines, "marked": frame.line, "style": style}


def line_of(frame: Frame | None) -> str:
    return place(frame) if frame else ""


def figure(value: float | None) -> str:
    return "" if value is None else number(value)


def op_title(op: Op) -> str:
    return f"{op.operator.short_name} in {op.node}" if op.node else op.operator.short_name
