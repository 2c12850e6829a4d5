"""How the distance between two runs grows, through the modules of a step and over the steps."""

import numpy as np

from analyzer.findings.diff.answer import ModuleDistance, StepDistance
from analyzer.findings.diff.block import Block
from analyzer.findings.diff.pairing import Pairing
from analyzer.reading.arrays import Array
from analyzer.reading.step import PHASES
from recorder.tracefile.schema import Role

_MOST_MODULES = 2000


def by_step(a: Block, b: Block, partners: Array) -> list[StepDistance]:
    marks = np.flatnonzero(partners >= 0)
    ours, theirs = a.mark_value[marks], b.mark_value[partners[marks]]
    measured = (a.values.row[ours] >= 0) & (b.values.row[theirs] >= 0)
    distance = a.values.distance(ours, b.values, theirs).astype(float)
    weight = np.maximum(a.values.rms(ours), b.values.rms(theirs)).clip(1e-100, 1e100) ** 2 * a.values.numel[ours]

    def together(role: Role) -> list[float | None]:
        rows = measured & (a.mark_role[marks] == role) & (weight > 0)
        steps, count = a.mark_step[marks[rows]], len(a.rows.numbers)
        squares = np.bincount(steps, distance[rows] ** 2 * weight[rows], count).tolist()
        totals = np.bincount(steps, weight[rows], count).tolist()
        return [(square / total) ** 0.5 if total else None for square, total in zip(squares, totals, strict=True)]

    columns = map(together, (Role.RESULT, Role.ROOT, Role.GRADIENT, Role.PARAMETER))
    return [
        StepDistance(step, root if result is None else result, gradients, parameters)
        for step, result, root, gradients, parameters in zip(a.rows.numbers, *columns, strict=True)
    ]


def by_module(pairing: Pairing, start: int) -> tuple[ModuleDistance, ...]:
    """From the pair `start` to the end of its step."""
    a, outputs = pairing.a, pairing.outputs
    pairs = start + np.flatnonzero(((np.diff(pairing.inputs.starts) > 0) & (np.diff(outputs.starts) > 0))[start:])
    if not len(pairs):
        return ()
    ops = pairing.nodes[0][pairs]
    in_step = a.op_step[ops] == a.op_step[ops[0]]
    pairs, ops = pairs[in_step], ops[in_step]
    modules = a.module_ids()[ops]
    ends = np.append((np.diff(modules) != 0) | (np.diff(a.phase[ops]) != 0), True)
    step = a.rows.numbers[a.op_step[ops[0]]]
    return tuple(
        ModuleDistance(
            step,
            PHASES[a.phase[ops[row]]],
            a.texts.name(int(modules[row])),
            float(outputs.distance[outputs.starts[pairs[row]]]),
        )
        for row in np.flatnonzero(ends)[:_MOST_MODULES]
    )
