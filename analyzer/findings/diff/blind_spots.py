"""What could not be compared, so that silence is not taken for agreement."""

import numpy as np

from analyzer.findings.diff.answer import Parting
from analyzer.findings.diff.judge import Judge
from analyzer.findings.diff.pairing import Pairing, PairKind
from analyzer.findings.diff.scene import subject_of
from analyzer.findings.diff.tolerance import GAIN, HALF, rounding
from analyzer.reading.arrays import Array
from analyzer.words import form
from recorder.tracefile.schema import Role


def other_sizes(parting: Parting) -> str | None:
    """Values of other sizes are no difference if they may be other parts of the same thing."""
    values, a, b = parting.values, parting.a, parting.b
    if parting.reason != "structure" or not (values and values.a and values.b) or values.distance != np.inf:
        return None
    in_parts = a and b and a.operator.key == b.operator.key and not a.operator.facts.view
    if values.a.layout.numel == values.b.layout.numel or not (in_parts or not (a or b)):
        return None
    sizes = f"{form(values.a)} in a and {form(values.b)} in b"
    return f"the runs cannot be compared from step {parting.step} on: {values.label} is {sizes}"


def of(judge: Judge) -> dict[str, str]:
    """The first of each kind."""
    a, gaps = judge.pairing.a, {}
    for mark in judge.pairing.outcomes.unmatched[:1]:
        name = a.mark(a.op_count + mark).name
        subject = f"the gradient of `{name}`" if name else "a gradient of a"
        gaps["gradient"] = f"{subject} cannot be compared: no parameters of b add up to its size"
    for pair in _blurred_results(judge.pairing)[:1]:
        step = a.mark(int(judge.pairing.nodes[0][pair])).step
        why = "they have other shapes, and are normalised or too coarse to be added up; return tensors of one shape"
        gaps["result"] = f"the results of step {step} cannot be compared: {why}"
    for pair in _in_other_orders(judge.pairing)[:1].tolist():
        end = a.mark(int(judge.pairing.nodes[0][pair]))
        why = "it is a transposed view, summarised in another order than in the other run; make it `.contiguous()`"
        gaps["order"] = f"in step {end.step}, {subject_of(end)} cannot be compared: {why}"
    for step in _partly_written_results(judge.pairing)[:1].tolist():
        gaps["unwritten"] = f"the results of step {a.rows.numbers[step]} cannot be compared: they hold unwritten memory"
    for step in _unchecked_steps(judge.pairing)[:1].tolist():
        ending = "the runs end in other ops, and return nothing that both have"
        gaps["end"] = f"step {a.rows.numbers[step]} cannot be compared: {ending}"
    return gaps


def _blurred_results(pairing: Pairing) -> list[int]:
    """A bag hardly changes when its elements do, so in a narrow dtype or after a norm a wrong piece could pass."""
    a, inputs = pairing.a, pairing.inputs
    results = (pair for pair, parts in pairing.parts.items() if a.mark_role[parts.marks[0][0]] == Role.RESULT)
    links = inputs.starts[list(results)]
    is_blurred = (inputs.eps[links] >= HALF.eps) | a.values.bags(inputs.a[links]).is_normalised
    pairs: list[int] = inputs.pair[links[is_blurred]].tolist()
    return pairs


def _in_other_orders(pairing: Pairing) -> Array:
    """Marks that agree only as bags. No later op shows whether their elements lie in the same places."""
    a, inputs = pairing.a, pairing.inputs
    links = np.flatnonzero((pairing.kind[inputs.pair] == PairKind.MARK) & ~pairing.in_order)
    links = links[(a.values.row[inputs.a[links]] >= 0) & (pairing.b.values.row[inputs.b[links]] >= 0)]
    bags = a.values.bags(inputs.a[links])
    return np.asarray(inputs.pair[links[(bags.low < bags.high) | (bags.finite < bags.numel)]])


def _partly_written_results(pairing: Pairing) -> Array:
    """The steps of those that other ops made in each run, so that the writes were not compared either."""
    (a, b), inputs = pairing.blocks, pairing.inputs
    links = inputs.starts[:-1][pairing.is_mark]
    marks = pairing.nodes[0][pairing.is_mark] - a.op_count
    unwritten = a.values.unwritten[inputs.a[links]] | b.values.unwritten[inputs.b[links]]
    made_otherwise = ~pairing.wired[links] & ~pairing.given[links]
    return np.asarray(a.mark_step[marks[unwritten & made_otherwise & (a.mark_role[marks] == Role.RESULT)]])


def _unchecked_steps(pairing: Pairing) -> Array:
    """Those that each run ends in ops of its own, with no result, loss or gradient to show what came of them."""
    a = pairing.a
    own = pairing.nodes[0][pairing.is_mark] - a.op_count
    tells = np.isin(a.mark_role[own], (Role.RESULT, Role.ROOT, Role.GRADIENT))
    steps = np.setdiff1d(np.arange(len(a.rows.numbers)), a.mark_step[own[tells]])
    steps = np.setdiff1d(steps, a.op_step[pairing.nodes[0][pairing.kind == PairKind.END]])
    lasts = []
    for block, unpaired in zip(pairing.blocks, pairing.unpaired, strict=True):
        ops = np.flatnonzero(block.computes)
        last = ops[np.diff(block.op_step[ops], append=-1) != 0]
        lasts.append(last[unpaired[last]])
        steps = np.intersect1d(steps, block.op_step[lasts[-1]])
    for side, (block, last) in enumerate(zip(pairing.blocks, lasts, strict=True)):
        last = last[np.isin(block.op_step[last], steps)]
        made = np.where(block.first_write(last) < 0, block.first_read(last), block.first_write(last))
        limit = GAIN * rounding(block.path_eps[made], block.values.rms(made))
        lasts[side] = block.op_step[last[~pairing.counterparts.exist(side, made, limit)]]
    return np.union1d(*lasts)
