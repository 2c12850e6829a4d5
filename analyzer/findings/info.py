"""What a trace holds and what state it is in."""

from dataclasses import dataclass
from typing import Any

from analyzer.reading.run import Run

_STATES_WORST_FIRST = ("damaged", "unsealed", "sealed")


@dataclass(frozen=True)
class Info:
    files: tuple[str, ...]
    format: int
    state: str
    bytes: int
    run_id: str | None
    ranks: tuple[int, ...]
    world_size: int
    steps: int
    step_ranges: tuple[tuple[int, int], ...]  # first and last of each unbroken stretch
    ops: int
    setup: dict[str, Any]
    exception: dict[str, Any] | None
    remarks: tuple[str, ...]
    gaps: tuple[str, ...]


def describe(run: Run, rank: int | None = None) -> Info:
    trace, traces = run.trace(rank), run.traces.values()
    for each in traces:
        each.file.verify()
    raised = trace.exception
    return Info(
        files=tuple(str(each.path) for each in traces),
        format=trace.file.format,
        state=min((each.file.state for each in traces), key=_STATES_WORST_FIRST.index),
        bytes=sum(each.path.stat().st_size for each in traces),
        run_id=trace.file.header.get("run_id"),
        ranks=tuple(run.traces),
        world_size=run.world_size,
        steps=trace.step_count,
        step_ranges=_ranges(trace.step_numbers[: trace.step_count]),
        ops=run.op_count,
        setup=trace.setup,
        exception=raised and {key: raised[key] for key in ("type", "message", "step")},
        remarks=tuple(note.facts["message"] for note in trace.notes("remark")),
        gaps=run.gaps,
    )


def _ranges(numbers: list[int]) -> tuple[tuple[int, int], ...]:
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
        ranges.append((first, number))
    return tuple(ranges)
