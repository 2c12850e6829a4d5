"""Walks the autograd graph from a tensor towards the loss, to the node where its gradient went wrong."""

from collections import defaultdict
from typing import Literal

from analyzer.dataflow.autograd import autograd
from analyzer.reading.model import Node, Value
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_ROW

Fault = Literal["missing", "zero", "non-finite"]

_COPIES = ("ToCopyBackward", "CloneBackward")
_VIEWS = tuple(
    f"{name}Backward"
    for name in ("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Expand")
)


def origins(step: Step, fault: Fault) -> dict[int, int]:
    """For each node that is sent a faulty gradient, the nearest node that sent one on although its own were sound.

    One search outwards from all such nodes answers for every parameter.
    """
    is_faulty = _faulty_values(step, fault)
    sent, received = dict[tuple[int, int], bool](), defaultdict[int, dict[int, bool]](dict)
    for node, emitted, slot, value in step.tuples("gradients", "node", "emitted", "slot", "value"):
        if emitted:
            sent[node, slot] = is_faulty[value]
        else:
            received[node][slot] = is_faulty[value]
    edges = defaultdict[int, list[tuple[int, int, int]]](list)
    for row, (node, slot, target) in enumerate(step.tuples("edges", "node", "slot", "target")):
        if sent.get((node, slot), fault != "non-finite"):  # a gradient that is None has no row
            edges[node].append((row, node, target))
    spoils = any if fault == "non-finite" else all
    sound = {node: node for node, slots in received.items() if not spoils(slots.values())}
    found, front = dict[int, int](), sound
    while front:
        onward = sorted((edge for node in front for edge in edges[node]), reverse=True)  # the first edge wins a tie
        reached = {target: front[node] for _, node, target in onward if target not in found}
        found |= reached
        front = {node: origin for node, origin in reached.items() if node not in sound}
    return found


def _faulty_values(step: Step, fault: Fault) -> list[bool]:
    if fault == "missing":
        return [False] * step.rows("values")
    is_zero = (step.summary_rows != NO_ROW) & (step.value_kinds == 0) & (step.value_peaks == 0)
    return list((is_zero if fault == "zero" else step.value_kinds != 0).tolist())


def stale_copy(step: Step, collector: int) -> tuple[Node, Node] | None:
    """The node that copied a leaf before this step, and one that used the copy, if that is the leaf's only use."""
    index, copy = collector, None
    while (senders := autograd(step).senders(index)) and (len(senders) == 1 or copy):
        node = step.node(senders[0])
        if node.forward_op is not None and node.forward_op[0] == step.number:
            return (copy, node) if copy else None
        if not node.name.startswith(_COPIES + _VIEWS):
            return None
        index, copy = node.index, copy or (node if node.name.startswith(_COPIES) else None)
    return None


def leaf_behind(step: Step, index: int) -> Value | None:
    """The leaf that this node's tensor is only a reshaped or converted form of."""
    node = step.node(index)
    while node.name.startswith(_COPIES + _VIEWS) and len(node.edges) == 1:
        ((target, _),) = node.edges.values()
        if target == NO_ROW:
            return None
        node = step.node(target)
    return node.leaf
