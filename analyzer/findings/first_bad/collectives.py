"""Matches a collective op with its counterparts on the other ranks."""

from functools import cache

from analyzer.reading.model import Op
from analyzer.reading.run import Run

_STEPS_APART = (0, -1, 1, -2, 2)  # ranks may count a step's end differently, as in a pipeline


class Collectives:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ops_of_step = cache(self._index_step)

    def counterparts(self, op: Op) -> tuple[list[Op], list[int]]:
        """The same collective on every rank that took part, this one included; and the ranks where it is missing."""
        notes = self._run.trace(op.rank).step(op.step).notes("collective", op.index)
        if not notes:
            return [op], []
        facts = notes[0].facts
        key = (facts["group"], facts["sequence"])
        found = {rank: op if rank == op.rank else self._find(rank, op.step, key) for rank in facts["ranks"]}
        return [each for each in found.values() if each], [rank for rank, each in found.items() if each is None]

    def _find(self, rank: int, step: int, key: tuple[str, int]) -> Op | None:
        trace = self._run.traces.get(rank)
        for number in (step + apart for apart in _STEPS_APART):
            if trace and trace.has_step(number) and key in (ops := self._ops_of_step(rank, number)):
                return trace.step(number).op(ops[key])
        return None

    def _index_step(self, rank: int, number: int) -> dict[tuple[str, int], int]:
        notes = self._run.trace(rank).step(number).notes("collective")
        return {(note.facts["group"], note.facts["sequence"]): note.op for note in notes}
