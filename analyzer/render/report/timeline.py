"""The report's section on how things changed over the steps."""

import math
from collections.abc import Sequence

from analyzer.findings.report import MOST_CITED
from analyzer.findings.timeline.answer import Extreme, Quantity, Series, Spike, Timeline
from analyzer.reading.model import Op
from analyzer.render.report.blocks import Block, Budget, figure, line_of, paragraph, row, table
from analyzer.render.report.charts import chart, chart_of_choice
from analyzer.render.report.finding import spike_data
from analyzer.words import op_at, share

_FIRST_TO_GROW = 2  # of the lines drawn at first; the largest fill the rest


def timeline(found: Timeline, culprit: Op | None, budget: Budget) -> list[Block]:
    blocks = _charts(found, culprit, budget) if len(found.points) > 1 else _only_step(found)
    blocks += _spikes(found.spikes, budget)
    growth = (
        {
            **row(grew.name, grew.quantity, str(grew.step), figure(grew.early), figure(grew.last)),
            "chart": (grew.quantity, grew.name),
        }
        for grew in budget.first(found.growth, 50, "growing activations, weights and gradients", "timeline --json")
    )
    blocks += table("What began to grow first", ("name", "quantity", "from step", "early", "last"), growth)
    blocks += _extremes("Closest to the limit of their dtype", found.headroom, budget)
    blocks += _extremes("Would overflow in float16", found.float16_overflow, budget)
    blocks += _extremes("Would underflow in float16", found.float16_underflow, budget)
    return blocks or [paragraph("The trace holds no step to plot.")]


def _only_step(found: Timeline) -> list[Block]:
    blocks = []
    for point in found.points:
        numbers = {"Loss": point.loss, "Gradient norm": point.gradient_norm, "Largest activation": point.activation}
        rows = (row(name, figure(value)) for name, value in numbers.items() if value is not None)
        blocks += table(f"Step {point.step} is the only step, so there is nothing to plot", ("", ""), rows)
    return blocks


def _charts(found: Timeline, culprit: Op | None, budget: Budget) -> list[Block]:
    points = found.points
    steps, spikes = [point.step for point in points], [spike.step for spike in found.spikes]
    losses, norms = [point.loss for point in points], [point.gradient_norm for point in points]
    peaks = {"Largest activation": [point.activation for point in points]}
    blocks = chart("Loss", steps, {"Loss": losses}, budget, spikes=spikes)
    blocks += chart("Gradient norm", steps, {"Gradient norm": norms}, budget, spikes=spikes)
    blocks += chart("Largest activation", steps, peaks, budget, limit=_limit_of_the_largest(found))
    choices: dict[Quantity, tuple[str, str, Sequence[Series]]] = {
        "activation": ("Largest activation by module", "module", found.activations),
        "weight": ("Largest weight by parameter", "parameter", found.weights),
        "gradient": ("Gradient norm by parameter", "parameter", found.gradients),
    }
    for quantity, (title, noun, series) in choices.items():
        leading = [growth.name for growth in found.growth if growth.quantity == quantity][:_FIRST_TO_GROW]
        leading += [culprit.module] if culprit and culprit.module else []
        blocks += chart_of_choice(title, quantity, noun, steps, _ranked(series, leading), budget)
    return blocks


def _peak(numbers: Sequence[float | None]) -> float:
    return max((abs(value) for value in numbers if value is not None and math.isfinite(value)), default=0)


def _ranked(series: Sequence[Series], leading: list[str]) -> list[Series]:
    places = {name: place for place, name in enumerate(dict.fromkeys(leading))}
    return sorted(series, key=lambda one: (places.get(one.name, len(places)), -_peak(one.numbers)))


def _limit_of_the_largest(found: Timeline) -> float | None:
    """Modules differ in dtype, so this is the limit of the one that came closest to its own."""
    leaders = {point.module for point in found.points}
    shares = [
        (_peak(one.numbers) / one.limit, one.limit) for one in found.activations if one.limit and one.name in leaders
    ]
    return max(shares)[1] if shares else None


def _spikes(spikes: Sequence[Spike], budget: Budget) -> list[Block]:
    rows = (
        row(
            str(spike.step),
            figure(spike.norm),
            figure(spike.usual),
            op_at(spike.op) if spike.op else "",
            spike_data(spike),
            op=budget.link(spike.op),
        )
        for spike in budget.first(spikes, MOST_CITED, "spikes", "timeline --all")
    )
    return table("Spikes", ("step", "gradient norm", "before, at most", "the size came in at", "data"), rows)


def _extremes(title: str, extremes: Sequence[Extreme], budget: Budget) -> list[Block]:
    rows = (
        row(
            extreme.module,
            extreme.phase,
            extreme.dtype,
            figure(extreme.magnitude),
            share(extreme.share_of_limit),
            f"{extreme.op} {line_of(extreme.location)}",
            op=budget.link_id(extreme.op_id),
        )
        for extreme in budget.first(extremes, MOST_CITED, f"rows of “{title}”", "timeline --json")
    )
    return table(title, ("module", "phase", "dtype", "magnitude", "of the limit", "op"), rows, closed=True)
