"""`timeline` in the terminal and as JSON."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from analyzer.findings.first_bad.answer import Data
from analyzer.findings.timeline import Extreme, Growth, Spike, Timeline
from analyzer.render.first_bad import describe_data
from analyzer.render.json_output import dumps, frame_json, op_json
from analyzer.render.plots import plot, sparkline
from analyzer.render.tables import short, table, with_plots
from analyzer.render.terminal import fact, gap_lines, labelled, text
from analyzer.words import counted, number, op_at, place, share

_SHOWN = 8


def to_json(found: Timeline) -> str:
    answer = {
        "rank": found.rank,
        "world_size": found.world_size,
        "points": [asdict(point) for point in found.points],
        "activations": {series.name: series.numbers for series in found.activations},
        "gradients": {series.name: series.numbers for series in found.gradients},
        "weights": {series.name: series.numbers for series in found.weights},
        "growth": [asdict(growth) for growth in found.growth],
        "spikes": [{**vars(spike), "op": spike.op and op_json(spike.op)} for spike in found.spikes],
        "headroom": _extremes_json(found.headroom),
        "float16_overflow": _extremes_json(found.float16_overflow),
        "float16_underflow": _extremes_json(found.float16_underflow),
    }
    return dumps(answer, ops=found.ops, gaps=found.gaps)


def _extremes_json(extremes: Sequence[Extreme]) -> list[dict[str, Any]]:
    return [{**asdict(extreme), "location": frame_json(extreme.location)} for extreme in extremes]


def to_lines(found: Timeline, show_all: bool = False) -> Iterator[Text]:
    limit = None if show_all else _SHOWN
    yield text(_headline(found), "bold")
    if found.world_size > 1:
        only = f"this is rank {found.rank} of {found.world_size} alone, and another may have gone bad"
        yield labelled("note", f"{only}; --rank shows one, and `first-bad` reads all", "bold yellow")
    if found.points:
        yield from _plots(found)
        yield from _spikes(found.spikes, limit)
        yield from _growth(found, limit)
    if found.headroom:
        yield from _extremes("closest to their dtype's limit", "largest", found.headroom, limit)
        yield from _extremes("would overflow in float16 (over 65504)", "largest", found.float16_overflow, limit)
        yield from _extremes("would underflow in float16 (rms under 6e-08)", "rms", found.float16_underflow, limit)
        if not found.float16_overflow and not found.float16_underflow:
            yield Text()
            yield labelled("float16", "no wider tensor would overflow or underflow as a whole")
    yield from gap_lines(found.gaps)


def _headline(found: Timeline) -> str:
    if not found.points:
        return "the trace holds no step"
    recorded = sum(point.recorded for point in found.points)
    first, last = found.points[0].step, found.points[-1].step
    parts = [f"step {first}" if first == last else f"steps {first} to {last}", f"{recorded:,} recorded"]
    if recorded < len(found.points):
        parts.append(f"{len(found.points) - recorded:,} from the history that `watch` kept")
    if skipped := sum(point.skipped for point in found.points):
        parts.append(f"{skipped:,} skipped by `GradScaler`")
    return f"{parts[0]}: {', '.join(parts[1:])}"


def _plots(found: Timeline) -> Iterator[Text]:
    points = found.points
    recorded = [point for point in points if point.recorded]
    broken = (point for point in recorded if not math.isfinite(point.activation or 0))
    largest = next(broken, None) or max(recorded, key=lambda point: point.activation or 0.0, default=None)
    where = f" (in `{largest.module}`)" if largest and largest.module else ""
    for title, shown, numbers in (
        ("loss", points, [point.loss for point in points]),
        ("gradient norm", points, [point.gradient_norm for point in points]),
        (f"largest activation{where}", recorded, [point.activation for point in recorded]),
    ):
        if lines := list(plot(title, [point.step for point in shown], numbers)):
            yield from [Text(), *lines]


def _spikes(spikes: Sequence[Spike], limit: int | None) -> Iterator[Text]:
    if spikes:
        yield Text()
    for spike in spikes[:limit]:
        rise = f"the gradient norm was {number(spike.norm)}, after at most {number(spike.usual)}"
        yield labelled("spike", f"in step {spike.step} {rise}", "bold yellow")
        if spike.op:
            yield fact(f"the size came in at {op_at(spike.op)} ({spike.op.id})")
        if fed := describe_data(Data(spike.samples, spike.batch, spike.epoch)):
            yield fact(f"data: {fed}")
    yield from _more(len(spikes[limit:]) if limit else 0)


def subject(growth: Growth) -> str:
    what = {"activation": "activations of", "weight": "parameter", "gradient": "gradient of"}[growth.quantity]
    return f"the {what} `{growth.name}`"


def _growth(found: Timeline, limit: int | None) -> Iterator[Text]:
    if len(found.points) < 2:
        return
    yield Text()
    if not found.growth:
        yield labelled("growth", "no activation, weight or gradient ended ten times above its early level")
        return
    firsts = {growth.quantity: growth for growth in reversed(found.growth)}
    for growth in sorted(firsts.values(), key=found.growth.index):
        yield labelled("first to grow", f"{subject(growth)}, from step {growth.step}", "bold yellow")
    steps = [point.step for point in found.points]
    shown = found.growth[:limit]
    header = ("from step", "what", "of", "early", "last", "over the steps")
    rows = [(str(each.step), each.quantity, each.name, short(each.early), short(each.last)) for each in shown]
    curves = [found.series_of(each).numbers for each in shown]
    yield from with_plots(header, rows, (0, 3, 4), lambda room: (sparkline(steps, each, room) for each in curves))
    yield from _more(len(found.growth) - len(rows))


def _extremes(title: str, measure: str, extremes: Sequence[Extreme], limit: int | None) -> Iterator[Text]:
    if not extremes:
        return
    yield from (Text(), text(title, "bold cyan"))
    rows = [
        (
            extreme.module,
            extreme.dtype,
            short(extreme.magnitude),
            share(extreme.share_of_limit),
            f"{extreme.op} ({extreme.op_id})",
            place(extreme.location),
        )
        for extreme in extremes[:limit]
    ]
    yield from table(("module", "dtype", measure, "of limit", "op", "line"), rows, right=(2, 3))
    yield from _more(len(extremes) - len(rows))


def _more(count: int) -> Iterator[Text]:
    if count:
        yield text(f"  and {counted(count, 'other')} (--all lists them)", "dim")
