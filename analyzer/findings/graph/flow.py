"""The dataflow of one step, or its autograd graph, in one form. Both point the way of the forward pass."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzer.dataflow.autograd import autograd
from analyzer.dataflow.index import dataflow
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Frame
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_ROW, OperandFlag, Phase, ValueFlag

Edges = dict[int, dict[int, bool]]  # for each vertex its neighbours, and whether a bad value passes between them


@dataclass(frozen=True)
class Flow:
    """A vertex is the index of an op or an autograd node. Among ops, a leaf is `len(step)` plus its value's index."""

    step: Step
    backward: bool
    order: list[int]  # all but the leaves, as they ran forward
    sources: Edges
    leaves: dict[int, int]  # to the leaf's value
    modules: list[str]
    views: set[int]
    bad: set[int]
    names: dict[int, list[str]]
    bad_values: NDArray[np.bool_]

    @cached_property
    def readers(self) -> Edges:
        readers: Edges = {}
        for vertex in self.order:
            for source, bad in self.sources[vertex].items():
                readers.setdefault(source, {})[vertex] = bad
        return readers

    @property
    def downstream(self) -> Edges:
        """The way that a bad value spreads."""
        return self.sources if self.backward else self.readers

    @property
    def upstream(self) -> Edges:
        return self.readers if self.backward else self.sources

    def stack(self, vertex: int) -> tuple[Frame, ...]:
        stacks = self.step.column("nodes", "stack") if self.backward else self.step.op_stacks
        return self.step.texts.stack(stacks.item(vertex))

    def __contains__(self, vertex: int) -> bool:
        return vertex in self.sources or vertex in self.leaves


def op_flow(step: Step, phases: Collection[Phase], above: float | None) -> Flow:
    bad_values = _bad_values(step, above)
    drawn = np.isin(step.column("ops", "phase"), [int(phase) for phase in phases])
    views = _view_ops(step)
    values, flags = step.column("operands", "value"), step.column("operands", "flags")
    ops, is_output = step.operand_ops, step.operand_is_output
    flow = dataflow(step)
    makers = np.where(flow.producers == NO_ROW, flow.writers, flow.producers)
    vertices = np.where(np.append(drawn, False)[makers], makers, len(step) + np.arange(len(makers)))

    order = np.flatnonzero(drawn).tolist()
    sources: Edges = {op: {} for op in order}
    reads = ~is_output & drawn[ops] & ((flags & int(OperandFlag.READ | OperandFlag.WRITTEN) != 0) | views[ops])
    read = values[reads]
    for op, source, bad in zip(ops[reads].tolist(), vertices[read].tolist(), bad_values[read].tolist(), strict=True):
        if source != op:
            sources[op][source] = bad or sources[op].get(source, False)

    leaves = {len(step) + value: value for value in read[vertices[read] >= len(step)].tolist()}
    bad_vertices = set(ops[is_output & bad_values[values]].tolist())
    bad_vertices.update(leaf for leaf, value in leaves.items() if bad_values[value])
    names: dict[int, list[str]] = {}
    for value, name in _given_names(step):
        names.setdefault(int(vertices[value]), []).append(name)
    modules = _texts(step, step.op_modules)
    return Flow(step, False, order, sources, leaves, modules, _indices(views), bad_vertices, names, bad_values)


def node_flow(step: Step, above: float | None) -> Flow:
    bad_values = _bad_values(step, above)
    leaves = autograd(step).leaves
    by_sequence = np.argsort(step.column("nodes", "sequence"), kind="stable").tolist()
    order = [node for node in by_sequence if node not in leaves]

    is_bad = bad_values[step.column("gradients", "value")]
    bad_gradients = set(step.tuples("gradients", "node", "emitted", "slot", rows=is_bad))
    sources: Edges = {node: {} for node in order}
    for node, slot, target in step.tuples("edges", "node", "slot", "target"):
        if node in sources and target != NO_ROW:
            sources[node][target] = (node, 1, slot) in bad_gradients or sources[node].get(target, False)
    bad = {node for node, emitted, _ in bad_gradients if emitted}
    bad.update(
        target for targets in sources.values() for target, is_bad in targets.items() if is_bad and target in leaves
    )

    forward_ops = np.where(step.column("nodes", "steps_back") == 0, step.column("nodes", "forward_op"), NO_ROW)
    views = _indices(np.append(_view_ops(step), False)[forward_ops])
    modules = _texts(step, step.column("nodes", "module"))
    names = _node_names(step, forward_ops, leaves)
    return Flow(step, True, order, sources, leaves, modules, views, bad, names, bad_values)


def without_views(flow: Flow, keep: Collection[int]) -> Flow:
    """Views change no number and outnumber everything else, so link their readers straight to what they view."""
    viewed = {
        view: next(iter(flow.sources[view]))
        for view in flow.views
        if len(flow.sources.get(view, ())) == 1 and view not in keep and view not in flow.names
    }
    for view in flow.order:  # in this order, what a view stands on is already resolved
        if view in viewed:
            viewed[view] = viewed.get(viewed[view], viewed[view])
    viewed = {view: base for view, base in viewed.items() if base not in viewed}
    sources: Edges = {}
    for vertex in flow.order:
        if vertex not in viewed:
            own = sources.setdefault(vertex, {})
            for source, bad in flow.sources[vertex].items():
                base = viewed.get(source, source)
                own[base] = bad or own.get(base, False)
    used = {source for own in sources.values() for source in own}
    linked = {vertex: own for vertex, own in sources.items() if own or vertex in used or vertex in keep}
    sources = linked or sources  # drops strays such as the `ones_like` that seeds a backward pass
    leaves = {leaf: value for leaf, value in flow.leaves.items() if leaf in used}
    return replace(flow, order=list(sources), sources=sources, leaves=leaves, views=set())


def _bad_values(step: Step, above: float | None) -> NDArray[np.bool_]:
    """One more entry than there are values, which answers for NO_ROW."""
    bad = step.value_kinds != 0
    if above is not None:
        bad |= (step.value_peaks > above) & step.values_where(lambda layout: layout.dtype in FLOAT_LIMITS)
    return np.append(bad & (step.column("values", "flags") & int(ValueFlag.UNWRITTEN) == 0), False)


def _view_ops(step: Step) -> NDArray[np.bool_]:
    return step.ops_where(lambda operator: "view" in operator.traits)


def _given_names(step: Step) -> list[tuple[int, str]]:
    flagged = np.flatnonzero(step.column("values", "flags") & int(ValueFlag.NAMED)).tolist()
    noted = [(note.facts["value"], note.facts["name"]) for note in step.notes("name")]
    names = noted + [(value, step.value(value).name) for value in flagged]
    return list(dict.fromkeys((value, name) for value, name in names if name and value not in (None, NO_ROW)))


def _node_names(step: Step, forward_ops: NDArray[Any], leaves: dict[int, int]) -> dict[int, list[str]]:
    node_of_op = {op: node for node, op in enumerate(forward_ops.tolist()) if op != NO_ROW}
    node_of_leaf = {value: node for node, value in leaves.items()}
    names: dict[int, list[str]] = {}
    for value, name in _given_names(step):
        node = node_of_leaf.get(value, node_of_op.get(dataflow(step).producers.item(value)))
        if node is not None:
            names.setdefault(node, []).append(name)
    return names


def _texts(step: Step, string_ids: NDArray[Any]) -> list[str]:
    return [step.texts.name(key) or "" for key in string_ids.tolist()]


def _indices(mask: NDArray[np.bool_]) -> set[int]:
    return set(np.flatnonzero(mask).tolist())
