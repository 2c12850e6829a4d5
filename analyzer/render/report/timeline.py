"""The report's charts over steps."""

import math
from collections.abc import Mapping, Sequence

from analyzer.findings.timeline.answer import Extreme, Series, Timeline
from analyzer.render.report.blocks import Block, Budget, figure, line_of, paragraph, row, table

_MOST_POINTS, _MOST_SERIES = 600, 5


def timeline(found: Timeline, budget: Budget) -> list[Block]:
    points = found.points
    steps = [point.step for point in points]
    headline = {
        "Loss": [point.loss for point in points],
        "Gradient norm": [point.gradient_norm for point in points],
        "Largest activation": [point.activation for point in points],
    }
    blocks = []
    if len(points) == 1:
        rows = (row(name, figure(numbers[0])) for name, numbers in headline.items() if numbers[0] is not None)
        blocks += table(f"Step {steps[0]} is the only step, so there is nothing to plot", ("", ""), rows)
    else:
        for name, numbers in headline.items():
            blocks += chart(name, steps, {name: numbers}, budget)
        blocks += chart("Largest activations by module", steps, _largest(found.activations, "modules", budget), budget)
        blocks += chart("Largest gradient norms", steps, _largest(found.gradients, "parameters", budget), budget)
    growth = (
        row(grew.name, grew.quantity, str(grew.step), figure(grew.early), figure(grew.last))
        for grew in budget.first(found.growth, 50, "growing modules and gradients", "timeline --json")
    )
    blocks += table("What began to grow first", ("name", "quantity", "from step", "early", "last"), growth)
    blocks += _extremes("Closest to the limit of their dtype", found.headroom, budget)
    blocks += _extremes("Would overflow in float16", found.float16_overflow, budget)
    blocks += _extremes("Would underflow in float16", found.float16_underflow, budget)
    return blocks or [paragraph("The trace holds no step to plot.")]


def chart(
    title: str, steps: Sequence[int], series: Mapping[str, Sequence[float | None]], budget: Budget
) -> list[Block]:
    """A long run is cut into stretches, each drawn by its worst step, so that no spike or nan is lost."""
    stride = math.ceil(len(steps) / budget.allowed(_MOST_POINTS))
    lines = []
    for name, numbers in series.items():
        known = [
            [
                (steps[at], value)
                for at in range(start, min(start + stride, len(steps)))
                if (value := numbers[at]) is not None
            ]
            for start in range(0, len(steps), stride or 1)
        ]
        worst = [max(stretch, key=lambda point: _severity(point[1])) for stretch in known if stretch]
        if worst:
            lines.append({"name": name, "points": worst})
    thinned = f"all but the worst of every {stride:,} steps in the charts; see `nananalyze timeline --json`"
    if lines and stride > 1 and thinned not in budget.left_out:
        budget.left_out.append(thinned)
    return [{"type": "chart", "title": title, "lines": lines}] if lines else []


def _severity(value: float) -> float:
    return math.inf if math.isnan(value) else abs(value)


def _largest(series: Sequence[Series], what: str, budget: Budget) -> dict[str, Sequence[float | None]]:
    def peak(line: Series) -> float:
        return max((abs(value) for value in line.numbers if value is not None and math.isfinite(value)), default=0)

    ranked = sorted(series, key=peak, reverse=True)
    return {
        line.name: line.numbers
        for line in budget.first(ranked, _MOST_SERIES, f"{what} in the charts", "timeline --json")
    }


def _extremes(title: str, extremes: Sequence[Extreme], budget: Budget) -> list[Block]:
    rows = (
        row(
            extreme.module,
            extreme.phase,
            extreme.dtype,
            figure(extreme.magnitude),
            f"{100 * extreme.share_of_limit:.2g}%",
            f"{extreme.op} {line_of(extreme.location)}",
            op=extreme.op_id,
        )
        for extreme in budget.first(extremes, 200, f"rows of “{title}”", "timeline --json")
    )
    return table(title, ("module", "phase", "dtype", "magnitude", "of the limit", "op"), rows, closed=True)
