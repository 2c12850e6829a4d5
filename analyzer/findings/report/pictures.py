"""The report's graphs. A page cannot lay a graph out, so the insides of folded boxes are drawn ahead of time."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from analyzer.errors import AnalysisError
from analyzer.findings.diff import Diff
from analyzer.findings.first_bad.answer import FirstBad
from analyzer.findings.graph import Box, Graph, View
from analyzer.findings.graph.build import Drawing
from analyzer.reading.model import Op
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace

_MOST_INSIDES, _FEWEST_INSIDES = 80, 8
_OPS_WALKED = 1_000_000  # each inside takes a walk over the whole step
_MOST_OPS_OF_A_NODE = 8


@dataclass(frozen=True)
class Picture:
    title: str
    graph: Graph
    opens: tuple[int, int] | None  # the picture and the folded box whose inside this is
    node_ops: dict[int, tuple[Op, ...]]  # by box: what an autograd node ran
    spans: dict[int, tuple[int, int]]  # by box: the indices of a fold's first and last op

    @property
    def ops(self) -> list[Op]:
        return [*(box.op for box in self.graph.boxes if box.op), *(op for ops in self.node_ops.values() for op in ops)]


def pictures(trace: Trace, found: FirstBad, difference: Diff | None) -> tuple[Picture, ...]:
    """Outer folds come before inner ones, so that any first few are a whole tree."""
    if not trace.op_count:
        return ()
    drawn = [
        (drawing, _picture(trace, title, drawing.graph(), None))
        for title, drawing in _drawings(trace, found, difference).items()
    ]
    affordable = _OPS_WALKED // max(picture.graph.ops for _, picture in drawn)
    most = len(drawn) + max(_FEWEST_INSIDES, min(_MOST_INSIDES, affordable))
    for outer, (drawing, picture) in enumerate(drawn):  # which grows meanwhile
        folds = [(at, box) for at, box in enumerate(picture.graph.boxes) if box.kind == "fold"]
        for at, box in sorted(folds, key=lambda fold: fold[1].status == "plain")[: most - len(drawn)]:
            drawn.append((drawing, _picture(trace, box.title, drawing.graph(fold=box), (outer, at))))
    return tuple(picture for _, picture in drawn)


def _drawings(trace: Trace, found: FirstBad, difference: Diff | None) -> dict[str, Drawing]:
    view, titles = View(above=found.above), {False: "Ops", True: "Autograd graph"}
    first = Drawing(trace, found, view)
    drawings = {titles[first.backward]: first}
    with suppress(AnalysisError):  # the step ran no backward pass
        drawings[titles[not first.backward]] = Drawing(trace, found, View(first.step, not first.backward, found.above))
    if difference and difference.first and difference.first.a and difference.first.rank == trace.rank:
        parting = {"Where the runs part": Drawing(trace, found, view, difference)}
        return {**drawings, **parting} if found.culprit else {**parting, **drawings}
    return drawings


def _picture(trace: Trace, title: str, graph: Graph, opens: tuple[int, int] | None) -> Picture:
    step, node_ops, spans = trace.step(graph.step), {}, {}
    for at, box in enumerate(graph.boxes):
        indices = _op_indices(step, box, graph.backward)
        if indices and box.kind == "fold":
            spans[at] = indices[0], indices[-1]
        elif indices and graph.backward:
            node_ops[at] = tuple(map(step.op, indices[-_MOST_OPS_OF_A_NODE:]))
    return Picture(title, graph, opens, node_ops, spans)


def _op_indices(step: Step, box: Box, backward: bool) -> list[int]:
    return np.flatnonzero(np.isin(step.column("ops", "node"), box.members)).tolist() if backward else list(box.members)
