"""Aligned columns and small plots for the terminal. Rows are single lines, so that `grep` and `head` work on them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from analyzer.render.terminal import drawable, width
from analyzer.words import printable

_PLOT_WIDTH, _LEAST_PLOT_WIDTH = 24, 6
_GAPS = 5  # before the column, and the deepest indent of a table


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = (), styles: Sequence[str] = ()
) -> Iterator[Text]:
    """`right` holds the indices of the columns to align right, and `styles` a style for each row."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row, style in zip(cells, ["bold", *(styles or [""] * len(rows))], strict=True):
        pads = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (pad + row[column] if column in right else row[column] + pad for column, pad in enumerate(pads))
        yield Text(("  " + "  ".join(padded)).rstrip(), style=style)


def short(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def blocks() -> str:
    """Characters of rising height that the terminal can show."""
    return drawable("▁▂▃▄▅▆▇█", "_.:-=+*#")


def bar(share: float, width: int) -> str:
    return blocks()[-1] * math.ceil(share * width)


def with_plots(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int], draw: Callable[[int], Iterable[str]]
) -> Iterator[Text]:
    """The last of `header` is for a column that `draw` fills, given its width. It is left out where it cannot fit."""
    room = min(width() - max(line.cell_len for line in table(header[:-1], rows, right)) - _GAPS, _PLOT_WIDTH)
    if room < max(len(header[-1]), _LEAST_PLOT_WIDTH):
        return table(header[:-1], rows, right)
    return table(header, [(*row, plot) for row, plot in zip(rows, draw(room), strict=True)], right)
