"""Numbers over steps as characters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from analyzer.render.tables import blocks, short
from analyzer.render.terminal import text, width

Numbers = Sequence[float | None]
WIDTH = 60
_LEAST_WIDTH = 8
_HEIGHT = 5
_LOG_FROM = 100.0  # the ratio of largest to smallest from which a plot is logarithmic
_MARGIN = 10
_NON_FINITE = "!"


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float

    @property
    def logarithmic(self) -> bool:
        return self.low > 0 and self.high >= self.low * _LOG_FROM

    def level(self, number: float, levels: int) -> int:
        """From 1 to `levels`."""
        low, high, at = (math.log(x) if self.logarithmic else x / 2 for x in (self.low, self.high, number))
        return 1 + round((at - low) / (high - low) * (levels - 1)) if high > low else 1


def columns_of(steps: Sequence[int], numbers: Numbers, width: int) -> list[float | None]:
    """One number for each column, evenly spaced by step. Of steps that share a column the worst shows."""
    span = steps[-1] - steps[0] + 1
    count = min(span, width)
    columns: list[float | None] = [None] * count
    for step, number in zip(steps, numbers, strict=True):
        at = (step - steps[0]) * count // span
        held = columns[at]
        if number is not None and (held is None or not math.isfinite(number) or abs(number) > abs(held)):
            columns[at] = number
    return [number for number in columns for _ in range(min(4, width // count))]


def _scale(columns: Numbers) -> _Scale:
    finite = [number for number in columns if number is not None and math.isfinite(number)]
    return _Scale(min(finite, default=0.0), max(finite, default=0.0))


def _row(columns: Numbers, scale: _Scale, row: int, height: int) -> str:
    glyphs = " " + blocks()
    steps = len(glyphs) - 1

    def glyph(number: float | None) -> str:
        if number is None or not math.isfinite(number):
            return " " if number is None else _NON_FINITE
        return glyphs[min(max(scale.level(number, height * steps) - row * steps, 0), steps)]

    return "".join(map(glyph, columns))


def sparkline(steps: Sequence[int], numbers: Numbers, width: int = 24) -> str:
    columns = columns_of(steps, numbers, width)
    return _row(columns, _scale(columns), 0, 1)


def plot(title: str, steps: Sequence[int], numbers: Numbers) -> Iterator[Text]:
    known = [number for number in numbers if number is not None]
    if not known:
        return
    if len(steps) == 1 or all(number == known[0] for number in known):
        yield Text.assemble(text(title, "bold"), f": {short(known[0])}", " throughout" * (len(known) > 1))
        return
    columns = columns_of(steps, numbers, min(WIDTH, max(width() - _MARGIN - 2, _LEAST_WIDTH)))
    scale = _scale(columns)
    facts = [f"{short(known[0])} to {short(known[-1])}"] + ["log scale"] * scale.logarithmic
    bad = [step for step, number in zip(steps, numbers, strict=True) if not math.isfinite(number or 0)]
    facts += [f"{_NON_FINITE} is inf or nan, first in step {step}" for step in bad[:1]]
    yield Text.assemble(text(title, "bold"), f": {'; '.join(facts)}")
    labels = {_HEIGHT - 1: short(scale.high), 0: short(scale.low)} if len(bad) < len(known) else {}
    for row in reversed(range(_HEIGHT)):
        line = Text(f"{labels.get(row, ''):>{_MARGIN}} |{_row(columns, scale, row, _HEIGHT)}".rstrip())
        line.highlight_words([_NON_FINITE], "bold red")
        yield line
    first = str(steps[0])
    yield Text(f"{'step':>{_MARGIN}}  {first} {steps[-1]:>{max(len(columns) - len(first) - 1, 1)}}", style="dim")
