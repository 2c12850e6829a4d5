"""The op log as columns, with one row for each output, since building millions of ops one by one is slow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from analyzer.findings.ops import OpLog
from analyzer.reading.arrays import Array
from analyzer.reading.model import Layout, Op
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_ROW

STATISTICS = ("nan", "pos_inf", "neg_inf", "zero", "min", "max", "mean", "rms")
_OPS_PER_BLOCK = 1 << 15


class Block(NamedTuple):
    """Rows of one step. What repeats is given once, by a key, and only in the first block that has it."""

    step: int
    new_sites: dict[tuple[int, ...], Op]  # an op of each phase, operator, node, module and stack
    new_layouts: dict[int, Layout]
    indices: list[int]
    sites: list[tuple[int, ...]]
    outputs: list[int]  # NO_ROW for an op that has none
    layouts: list[int]
    statistics: list[tuple[Any, ...] | None]


def blocks(log: OpLog, limit: int | None) -> Iterator[Block]:
    sites, layouts, room = set[tuple[int, ...]](), {NO_ROW}, len(log) if limit is None else limit
    for number, indices in log.indices.items():
        wanted, room = indices[:room], max(room - len(indices), 0)
        for start in range(0, len(wanted), _OPS_PER_BLOCK):
            block = _block(log.trace.step(number), wanted[start : start + _OPS_PER_BLOCK], sites, layouts)
            sites.update(block.new_sites)
            layouts.update(block.new_layouts)
            yield block


def _block(step: Step, indices: Array, known_sites: set[tuple[int, ...]], known_layouts: set[int]) -> Block:
    counts = step.column("ops", "outputs")[indices].astype(np.int64)
    rows_of_op = np.maximum(counts, 1)
    ops, has_output = np.repeat(indices, rows_of_op), np.repeat(counts > 0, rows_of_op)
    outputs = np.arange(len(ops)) - np.repeat(np.cumsum(rows_of_op) - rows_of_op, rows_of_op)
    operands = np.where(has_output, step.operand_starts[ops] + step.column("ops", "inputs")[ops] + outputs, NO_ROW)
    values = _take(step.column("operands", "value"), operands)
    layouts, summaries = _take(step.column("values", "layout"), values).tolist(), _take(step.summary_rows, values)
    measured = iter(step.tuples("summaries", *STATISTICS, rows=summaries[summaries != NO_ROW]))
    nodes = _take(step.column("nodes", "name"), step.column("ops", "node")[ops])
    own = (step.column("ops", "phase"), step.column("ops", "operator"), step.op_modules, step.op_stacks)
    sites = list(zip(nodes.tolist(), *(column[ops].tolist() for column in own), strict=True))
    an_op_of = dict(zip(sites, ops.tolist(), strict=True))
    return Block(
        step.number,
        {site: step.op(an_op_of[site]) for site in an_op_of.keys() - known_sites},
        {layout: step.texts.layout(layout) for layout in set(layouts) - known_layouts},
        ops.tolist(),
        sites,
        np.where(has_output, outputs, NO_ROW).tolist(),
        layouts,
        [None if row == NO_ROW else next(measured) for row in summaries.tolist()],
    )


def _take(column: Array, rows: Array) -> Array:
    taken = np.full(len(rows), NO_ROW, np.int64)
    taken[rows != NO_ROW] = column[rows[rows != NO_ROW]]
    return taken
