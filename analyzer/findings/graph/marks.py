"""Finds the culprit, its path and the other things to mark among the vertices of a flow."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from analyzer.findings.first_bad.answer import FirstBad
from analyzer.findings.graph.flow import Edges, Flow
from analyzer.reading.model import Op

_PATH_START, _PATH_END = 3, 1
_CONTEXT, _SURROUNDINGS, _NAMED = 3, 10, 6


@dataclass(frozen=True)
class Marks:
    path: tuple[int, ...]  # from the culprit, if this flow has it, towards the harm
    culprit: int | None
    parting: int | None
    chosen: int | None

    @property
    def vertices(self) -> set[int]:
        return {vertex for vertex in (self.culprit, self.parting, self.chosen) if vertex is not None}


def find_marks(flow: Flow, first_bad: FirstBad, parting: Op | None, chosen: Op | None) -> Marks:
    culprit = _culprit_vertex(flow, first_bad)
    here = (op for op in first_bad.path if _is_here(flow, op))
    on_path = (op.node_index if flow.backward else op.index for op in here)
    path = dict.fromkeys(vertex for vertex in (culprit, *on_path) if vertex is not None and vertex in flow)
    if culprit is not None and first_bad.culprit and stands_in(flow, culprit, first_bad.culprit.op):
        path = {}  # the bad value travels in the direction that is not drawn
    return Marks(tuple(path), culprit, vertex_of(flow, parting), vertex_of(flow, chosen))


def vertex_of(flow: Flow, op: Op | None) -> int | None:
    """The op itself; or its forward op or its autograd node, if only the other direction is drawn."""
    if op is None or not _is_here(flow, op):
        return None
    step = flow.step
    if flow.backward:
        if op.node_index is not None:
            return op.node_index
        made = (step.column("nodes", "forward_op") == op.index) & (step.column("nodes", "steps_back") == 0)
        return next(iter(np.flatnonzero(made).tolist()), None)
    if op.index in flow:
        return op.index
    forward = None if op.node_index is None else step.node(op.node_index).forward_op
    return forward[1] if forward and forward[0] == step.number and forward[1] in flow else None


def stands_in(flow: Flow, vertex: int, op: Op) -> bool:
    """Whether the vertex is only the op's counterpart in the other direction."""
    return op.node_index is None if flow.backward else vertex != op.index and vertex not in flow.leaves


def _is_here(flow: Flow, op: Op) -> bool:
    return (op.step, op.rank) == (flow.step.number, flow.step.rank)


def _culprit_vertex(flow: Flow, first_bad: FirstBad) -> int | None:
    source = first_bad.culprit
    if source is None or not _is_here(flow, source.op):
        return None
    if source.op.phase == "input" and source.value is not None:
        storage = flow.step.column("values", "storage")
        leaves = {value: leaf for leaf, value in flow.leaves.items() if storage[value] == source.value.storage}
        if leaves:
            return leaves.get(source.value.index, leaves[min(leaves)])
    return vertex_of(flow, source.op)


def spread(flow: Flow, marks: Marks) -> tuple[set[int], list[tuple[int, int]]]:
    """What the culprit's bad value reached, and the hops of its path that are no edge, such as through `.item()`."""
    reached: set[int] = set()
    hops = []
    path = [vertex for vertex in marks.path if vertex in flow]
    for previous, start in pairwise([None, *path]):
        if start is None or start in reached:
            continue
        if previous is not None:
            hops.append((previous, start))
        reached.add(start)
        pending = [start]
        while pending:
            for vertex, bad in flow.downstream.get(pending.pop(), {}).items():
                if bad and vertex in flow.bad and vertex not in reached:
                    reached.add(vertex)
                    pending.append(vertex)
    return reached, hops


def pinned(flow: Flow, marks: Marks) -> set[int]:
    """What is drawn on its own, however much is folded: the marks, both ends of the path, and a little context."""
    pins = marks.vertices
    if marks.chosen is not None:
        pins.update(_nearest(marks.chosen, _SURROUNDINGS, flow.sources, flow.readers))
    elif marks.parting is not None:
        pins.update(_nearest(marks.parting, _CONTEXT, flow.upstream), _nearest(marks.parting, 2, flow.downstream))
    else:
        pins.update(marks.path[:_PATH_START], marks.path[-_PATH_END:])
        if marks.culprit is not None:
            pins.update(_nearest(marks.culprit, _CONTEXT, flow.upstream))
    pins.update(islice((vertex for vertex in flow.names if vertex in flow), _NAMED))
    return {vertex for vertex in pins if vertex in flow}


def _nearest(start: int, count: int, *directions: Edges) -> Iterable[int]:
    found = [start]
    for vertex in found:
        for edges in directions:
            found += [neighbour for neighbour in islice(edges.get(vertex, ()), count) if neighbour not in found]
        if len(found) > count:
            break
    return found[1 : count + 1]
