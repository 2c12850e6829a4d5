"""Pairs the steps of two traces, and groups them into blocks."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from analyzer.dataflow.unwritten import Unwritten
from analyzer.findings.diff.block import Block
from analyzer.reading.rows import Rows
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import StepFlag

BLOCK_OPS = 30_000
StepPair = tuple[int, int]  # rows of the two step indexes


def paired_steps(a: Trace, b: Trace, start: tuple[int, int] | None = None) -> list[StepPair]:
    """Steps with the same number; or, given a step of each, those two and the ones that follow them."""
    if start:
        a.step(start[0]), b.step(start[1])  # an unknown step raises, with the nearest ones
    shift = start[1] - start[0] if start else 0
    rows_of_b = {number: row for row, number in enumerate(b.step_numbers)}
    pairs = [
        (row, rows_of_b[number + shift])
        for row, number in enumerate(a.step_numbers)
        if number + shift in rows_of_b and (not start or number >= start[0])
    ]
    ours, theirs = a.step_flags.tolist(), b.step_flags.tolist()
    tail, damaged = int(StepFlag.TAIL), int(StepFlag.DAMAGED)
    return [(i, j) for i, j in pairs if not ((ours[i] ^ theirs[j]) & tail or (ours[i] | theirs[j]) & damaged)]


def spans(a: Trace, b: Trace, pairs: list[StepPair]) -> Iterator[list[StepPair]]:
    """Groups of steps that follow each other in both traces, each of about BLOCK_OPS ops."""
    sizes = [(np.diff(trace.starts["ops"]) + np.diff(trace.starts["marks"])).tolist() for trace in (a, b)]
    span: list[StepPair] = []
    ops = 0
    for i, j in pairs:
        size = max(sizes[0][i], sizes[1][j])
        if span and (ops + size > BLOCK_OPS or (i - 1, j - 1) != span[-1]):
            yield span
            span, ops = [], 0
        span.append((i, j))
        ops += size
    if span:
        yield span


class BlockReader:
    """Reads spans in order, and remembers from one to the next which memory is still unwritten."""

    def __init__(self, a: Trace, b: Trace) -> None:
        self._traces, self._unwritten = (a, b), (Unwritten(), Unwritten())

    def read(self, span: list[StepPair]) -> tuple[Block, Block]:
        a, b = (
            Block(Rows(self._traces[side], span[0][side], span[-1][side] + 1), self._unwritten[side]) for side in (0, 1)
        )
        return a, b


def ranges(numbers: list[int]) -> str:
    """`0 to 4, 9`"""
    breaks = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
    runs = [numbers[start:stop] for start, stop in pairwise(breaks) if stop > start]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    return ", ".join(texts if len(texts) < 6 else [*texts[:3], "...", texts[-1]]) or "none"
