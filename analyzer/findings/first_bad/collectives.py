"""Matches a collective op with its counterparts on the other ranks, and its elements with theirs."""

from functools import cache

import numpy as np

from analyzer.dataflow.regions import Mask
from analyzer.findings.first_bad.masks import MAX_ELEMENTS, read_places
from analyzer.reading.model import Op
from analyzer.reading.run import Run

_STEPS_APART = (0, -1, 1, -2, 2)  # ranks may count a step's end differently, as in a pipeline


class Collectives:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ops_of_step = cache(self._index_step)

    def counterparts(self, op: Op) -> dict[int, Op | None]:
        """The same collective on every rank that took part, in the group's order. None where it is missing."""
        notes = self._run.trace(op.rank).step(op.step).notes("collective", op.index)
        if not notes:
            return {op.rank: op}
        facts = notes[0].facts
        key = (facts["group"], facts["sequence"])
        return {rank: op if rank == op.rank else self._find(rank, op.step, key) for rank in facts["ranks"]}

    def _find(self, rank: int, step: int, key: tuple[str, int]) -> Op | None:
        trace = self._run.traces.get(rank)
        for number in (step + apart for apart in _STEPS_APART):
            if trace and trace.has_step(number) and key in (ops := self._ops_of_step(rank, number)):
                return trace.step(number).op(ops[key])
        return None

    def _index_step(self, rank: int, number: int) -> dict[tuple[str, int], int]:
        notes = self._run.trace(rank).step(number).notes("collective")
        return {(note.facts["group"], note.facts["sequence"]): note.op for note in notes}


def sent_for(op: Op, output: int, wanted: Mask, sender: Op, ranks: list[int]) -> dict[int, Mask] | None:
    """The sender's inputs, with the elements that became the wanted ones of an output. None if that is not known."""
    places, shares, made = read_places(sender), op.operator.facts.shares, op.outputs[output]
    if not places:
        return {}
    if shares is None or wanted is None or op.rank not in ranks:
        return None
    own, other, counts = ranks.index(op.rank), ranks.index(sender.rank), (len(places), len(op.outputs))
    if shares == "gathered" and counts == (1, len(ranks)):
        place, elements = places[0], wanted & (output == other)
    elif shares == "scattered" and counts == (len(ranks), 1):
        place, elements = places[own], wanted
    elif len(places) != len(op.outputs) or sender.inputs[places[output]].layout.numel > MAX_ELEMENTS:
        return None
    elif shares == "gathered" and made.layout.numel % len(ranks) == 0:
        place, elements = places[output], wanted.reshape(len(ranks), -1)[other]
    elif shares == "scattered":
        place, elements = places[output], np.outer(np.arange(len(ranks)) == own, wanted)
    else:
        place, elements = places[output], wanted
    sent = sender.inputs[place]
    return {place: elements.reshape(sent.shape)} if elements.size == sent.layout.numel else None
