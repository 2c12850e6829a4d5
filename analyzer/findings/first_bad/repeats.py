"""Explains a call once, however often a long step repeats it."""

import numpy as np

from analyzer.dataflow.regions import Mask
from analyzer.findings.first_bad.masks import read_places
from analyzer.findings.first_bad.operands import Explanation, bad_scalars, explain
from analyzer.findings.first_bad.scan import kinds_of
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step


class Explanations:
    """A cache of `explain`, whose key must cover all that `explain` reads."""

    def __init__(self, above: float | None) -> None:
        self._above = above
        self._known: dict[tuple[object, ...], tuple[Explanation, int]] = {}

    def of(self, step: Step, op: Op, output: int, kind: int, mask: Mask) -> tuple[Explanation, int]:
        """The explanation, and the bad kinds among the op's Python numbers."""
        call = op.rank, op.name, step.column("ops", "arguments").item(op.index), step.scalars(op.index)
        operands = [(place, self._likeness(step, op.inputs[place])) for place in read_places(op, output)]
        wanted = output, kind, None if mask is None else np.packbits(mask).tobytes()
        has_own_notes = bool(step.notes("witness", op.index) or step.notes("route", op.index))
        key = call, wanted, has_own_notes and op.id, self._likeness(step, op.outputs[output]), *operands
        if (known := self._known.get(key)) is None:
            known = self._known[key] = explain(step, op, output, kind, mask, self._above), bad_scalars(op, self._above)
        return known

    def _likeness(self, step: Step, value: Value) -> tuple[object, ...]:
        summary = value.summary
        if summary is None or not (kinds := kinds_of(value, self._above)):
            is_saved = step.note_about_value("tensor", value.index)  # as the targets of `nll_loss` may be
            return value.layout.shape, is_saved and value.id
        positions = step.note_about_value("map", value.index)
        return value.layout.shape, kinds, summary.nan, summary.pos_inf, summary.neg_inf, positions and positions.data()
