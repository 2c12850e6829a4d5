"""Numbers over steps, thinned to what a page can hold."""

import math
from collections.abc import Mapping, Sequence

from analyzer.findings.timeline.answer import Series
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.render.report.blocks import Block, Budget

_MOST_POINTS, _FEWEST_POINTS = 600, 20  # of one line
_MOST_POINTS_TO_CHOOSE_FROM = 25_000  # in all the lines of one chart
_MOST_LINES, _LINES_AT_FIRST = 5_000, 4
_DTYPE_OF_LIMIT = {limits.max: dtype for dtype, limits in reversed(FLOAT_LIMITS.items())}


def chart(
    title: str,
    steps: Sequence[int],
    series: Mapping[str, Sequence[float | None]],
    budget: Budget,
    *,
    limit: float | None = None,
    spikes: Sequence[int] = (),
) -> list[Block]:
    most = budget.allowed(_MOST_POINTS)
    lines = [_line(Series(name, tuple(numbers), limit), steps, most, budget) for name, numbers in series.items()]
    return [{**block, "spikes": spikes[:_MOST_POINTS]} for block in _block(title, steps, lines)]


def chart_of_choice(
    title: str, key: str, noun: str, steps: Sequence[int], series: Sequence[Series], budget: Budget
) -> list[Block]:
    """The reader chooses among `series`, of which the first few are drawn. `key` names the choice in the address."""
    kept = budget.first(series, _MOST_LINES, f"{noun}s in “{title}”", "timeline --json")
    each = budget.allowed(_MOST_POINTS_TO_CHOOSE_FROM) // max(1, len(kept))
    most = budget.allowed(_MOST_POINTS)
    lines = [
        _line(one, steps, most if at < _LINES_AT_FIRST else min(most, max(_FEWEST_POINTS, each)), budget)
        for at, one in enumerate(kept)
    ]
    choice = {"key": key, "noun": noun, "first": _LINES_AT_FIRST}
    return [{**block, "choice": choice} for block in _block(title, steps, lines)]


def _block(title: str, steps: Sequence[int], lines: Sequence[Block]) -> list[Block]:
    """The axis spans all the steps, whichever of them a line has numbers for."""
    drawn = [line for line in lines if line["points"]]
    return [{"type": "chart", "title": title, "steps": (steps[0], steps[-1]), "lines": drawn}] if drawn else []


def _line(series: Series, steps: Sequence[int], most: int, budget: Budget) -> Block:
    """A long run is cut into stretches, each drawn by its worst steps, so that no spike or nan is lost."""
    known = [(step, value) for step, value in zip(steps, series.numbers, strict=True) if value is not None]
    stride = math.ceil(len(known) / most) or 1
    points = [point for start in range(0, len(known), stride) for point in _worst(known[start : start + stride])]
    thinned = "all but the worst step of each stretch in long charts; see `nananalyze timeline --json`"
    if stride > 1 and thinned not in budget.left_out:
        budget.left_out.append(thinned)
    limit = (series.limit, _DTYPE_OF_LIMIT.get(series.limit, "dtype")) if series.limit else None
    return {"name": series.name, "points": points, "limit": limit}


def _worst(stretch: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """The first inf or nan, and the largest finite number, which often shows how it came about."""
    finite = [point for point in stretch if math.isfinite(point[1])]
    largest = sorted(finite, key=lambda point: -abs(point[1]))[:1]
    return sorted(largest + [point for point in stretch if not math.isfinite(point[1])][:1])
