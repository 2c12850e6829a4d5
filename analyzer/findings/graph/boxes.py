"""Describes one vertex, or a run of them, as a box."""

from collections.abc import Sequence
from functools import cached_property

from analyzer.findings.graph.answer import Box, Leaf, Status
from analyzer.findings.graph.flow import Flow
from analyzer.findings.graph.marks import Marks
from analyzer.findings.graph.modules import Path, common_path
from analyzer.reading.model import Op, Value, own_frame
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import NO_ROW, Role, ValueFlag

_LEAVES_LISTED = 4


class Boxes:
    def __init__(self, trace: Trace, flow: Flow, marks: Marks, reached: set[int]) -> None:
        self._trace = trace
        self._flow = flow
        self._step = flow.step
        self._marks = marks
        self._reached = reached

    def single(self, vertex: int, hidden_leaves: Sequence[int]) -> Box:
        flow = self._flow
        is_leaf = vertex in flow.leaves
        leaves = [vertex] if is_leaf else hidden_leaves
        return Box(
            kind="leaf" if is_leaf else "op",
            title=self.leaf(vertex).name if is_leaf else self._title(vertex),
            status=self._status([vertex]),
            names=tuple(flow.names.get(vertex, ())),
            parts=vertex == self._marks.parting,
            chosen=vertex == self._marks.chosen,
            module=None if is_leaf else flow.modules[vertex] or None,
            location=None if is_leaf else own_frame(flow.stack(vertex)),
            value=self._result(vertex),
            op=None if is_leaf else self._op(vertex),
            size=0 if is_leaf else 1,
            leaves=tuple(self.leaf(leaf) for leaf in leaves[:_LEAVES_LISTED]),
            leaf_count=len(leaves),
            members=() if is_leaf else (vertex,),
        )

    def fold(self, members: Sequence[int], paths: Sequence[Path], leaves: Sequence[int], whole: bool) -> Box:
        """`whole` says that the run is a complete call of the module that its members share."""
        shared = common_path(paths)
        return Box(
            kind="fold",
            title=self._fold_title(members, paths, shared, whole),
            status=self._status([*members, *leaves]),
            names=tuple(name for vertex in (*members, *leaves) for name in self._flow.names.get(vertex, ())),
            module=".".join(shared) or None,
            location=own_frame(self._flow.stack(members[0])) if len(set(paths)) == 1 else None,
            value=self._result(members[0] if self._flow.backward else members[-1]),
            size=len(members),
            leaves=tuple(self.leaf(leaf) for leaf in leaves[:_LEAVES_LISTED]),
            leaf_count=len(leaves),
            members=tuple(members),
        )

    def leaf(self, vertex: int) -> Leaf:
        value = self._step.value(self._flow.leaves[vertex])
        unnamed = "parameter" if value.flags & ValueFlag.PARAMETER else "input"
        role = self._roles.get(value.index)
        names = self._flow.names.get(vertex) or [role or value.name or unnamed]
        return Leaf(names[0], value)

    def is_data(self, leaf: int) -> bool:
        """Neither the model's nor the optimizer's, and more than a constant."""
        value = self._flow.leaves[leaf]
        if value in self._roles or self._step.column("values", "flags").item(value) & ValueFlag.PARAMETER:
            return False
        return self._step.texts.layout(self._step.column("values", "layout").item(value)).numel > 1

    @cached_property
    def _roles(self) -> dict[int, str]:
        prefixes = {Role.GRADIENT: "gradient of ", Role.STATE: "", Role.BUFFER: "", Role.PARAMETER: ""}
        name_of = self._step.texts.name
        return {
            value: f"{prefixes[role]}{name_of(name)}"
            for role, name, value in self._step.tuples("marks", "role", "name", "value")
            if role in prefixes and value != NO_ROW and name_of(name)
        }

    def _fold_title(self, members: Sequence[int], paths: Sequence[Path], shared: Path, whole: bool) -> str:
        if whole and shared:
            return ".".join(shared)
        if self._flow.backward:
            members, paths = members[::-1], paths[::-1]  # as the gradient meets them
        inner = list(dict.fromkeys(path[len(shared)] for path in paths if len(path) > len(shared)))
        if not inner:
            names = [self._title(vertex).removeprefix("aten.") for vertex in (members[0], members[-1])]
            return (", " if len(members) == 2 else " ... ").join(names)
        prefix = "".join(f"{part}." for part in shared)
        if len(inner) == 1:
            return f"{prefix}{inner[0]} and ops around it"
        return f"{prefix}{inner[0]}{', ' if len(inner) == 2 else ' ... '}{inner[-1]}"

    def _status(self, vertices: Sequence[int]) -> Status:
        if self._marks.culprit in vertices:
            return "culprit"
        if not self._reached.isdisjoint(vertices):
            return "carries"
        return "plain" if self._flow.bad.isdisjoint(vertices) else "holds"

    def _title(self, vertex: int) -> str:
        texts = self._step.texts
        if self._flow.backward:
            return texts.name(self._step.column("nodes", "name").item(vertex)) or "?"
        return texts.operator(self._step.column("ops", "operator").item(vertex)).short_name

    def _op(self, vertex: int) -> Op | None:
        return self._trace.forward_op(self._step.number, vertex) if self._flow.backward else self._step.op(vertex)

    def _result(self, vertex: int) -> Value | None:
        """Of several outputs or gradients, a bad one; and one that travels on before one that ends in a leaf."""
        flow = self._flow
        if flow.backward:
            node = self._step.node(vertex)
            onward = [slot for slot, (target, _) in node.edges.items() if target not in flow.leaves]
            emitted = [node.emitted[slot] for slot in sorted(node.emitted, key=lambda slot: slot not in onward)]
            values = list(node.received.values()) if vertex in flow.leaves else emitted
        elif vertex in flow.leaves:
            values = [self._step.value(flow.leaves[vertex])]
        else:
            values = list(self._step.op(vertex).outputs)
        return max(values, key=lambda value: bool(flow.bad_values[value.index]), default=None)
