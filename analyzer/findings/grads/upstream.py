"""Walks the autograd graph from a tensor towards the loss, to the node where its gradient went wrong."""

from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from analyzer.reading.model import Node, Value
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_ROW

Test = Callable[[Value | None], bool]

_COPIES = ("ToCopyBackward", "CloneBackward")
_VIEWS = tuple(
    f"{name}Backward"
    for name in ("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Expand")
)


def is_missing(gradient: Value | None) -> bool:
    return gradient is None


def is_zero(gradient: Value | None) -> bool:
    return gradient is None or (gradient.summary is not None and not gradient.kinds and gradient.summary.peak == 0)


def is_non_finite(gradient: Value | None) -> bool:
    return gradient is not None and bool(gradient.kinds)


class Upstream:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._senders = defaultdict[int, list[tuple[int, int]]](list)
        edges = (step.column("edges", name).tolist() for name in ("node", "slot", "target"))
        for node, slot, target in zip(*edges, strict=True):
            self._senders[target].append((node, slot))
        self._nodes: dict[int, Node] = {}

    def node(self, index: int) -> Node:
        if index not in self._nodes:
            self._nodes[index] = self._step.node(index)
        return self._nodes[index]

    def collector(self, leaf: Value) -> int | None:
        """The `AccumulateGrad` node of a leaf."""
        leaves = self._step.column("nodes", "leaf")
        nodes = np.flatnonzero(leaves != NO_ROW)
        storages, offsets = (self._step.column("values", name)[leaves[nodes]] for name in ("storage", "offset"))
        return next(iter(nodes[(storages == leaf.storage) & (offsets == leaf.offset)].tolist()), None)

    def origin(self, start: int, is_wrong: Test) -> Node | None:
        """The nearest node that sent a wrong gradient this way although what it received was not wrong."""
        queue, seen = deque([start]), {start}
        while queue:
            for index, slot in self._senders[queue.popleft()]:
                node = self.node(index)
                if not is_wrong(node.emitted.get(slot)):
                    continue
                received = [is_wrong(gradient) for gradient in node.received.values()]
                if received and not (any(received) if is_wrong is is_non_finite else all(received)):
                    return node
                if index not in seen:
                    seen.add(index)
                    queue.append(index)
        return None

    def stale_copy(self, collector: int) -> tuple[Node, Node] | None:
        """The node that copied a leaf before this step, and one that used the copy, if that is the leaf's only use."""
        index, copy = collector, None
        while len(self._senders[index]) == 1 or copy:
            if not self._senders[index]:
                return None
            node = self.node(self._senders[index][0][0])
            if self.made_here(node):
                return (copy, node) if copy else None
            if not node.name.startswith(_COPIES + _VIEWS):
                return None
            index, copy = node.index, copy or (node if node.name.startswith(_COPIES) else None)
        return None

    def made_here(self, node: Node) -> bool:
        return node.forward_op is not None and node.forward_op[0] == self._step.number

    def leaf_behind(self, index: int) -> Value | None:
        """The leaf that this node's tensor is only a reshaped or converted form of."""
        node = self.node(index)
        while node.name.startswith(_COPIES + _VIEWS) and len(node.edges) == 1:
            ((target, _),) = node.edges.values()
            if target == NO_ROW:
                return None
            node = self.node(target)
        return node.leaf
