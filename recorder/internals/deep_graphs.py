"""Keeps a very deep autograd graph from overflowing the stack when it is freed.

torch frees a graph in a loop, but recursively once its nodes have had Python objects, as recording gives them. So some
nodes are held as anchors, at which that recursion stops, and are let go one at a time from the root downwards.
"""

import atexit
import ctypes
import sys
from collections.abc import Collection
from typing import Any

_LEVELS_BETWEEN_ANCHORS = 5000
_anchors: list[Any] = []  # nearest to the root last; they may outlive a recording, as its returned loss does


def anchor(nodes: Collection[Any]) -> None:
    if len(nodes) <= _LEVELS_BETWEEN_ANCHORS:
        return
    levels = dict.fromkeys(nodes, 1)
    for node in sorted(nodes, key=lambda node: node._sequence_nr(), reverse=True):  # a node comes before its targets
        for target, _ in node.next_functions:
            if target in levels:
                levels[target] = max(levels[target], levels[node] + 1)
    held = set(map(id, _anchors))
    new = [node for node, level in levels.items() if level % _LEVELS_BETWEEN_ANCHORS == 0 and id(node) not in held]
    _anchors.extend(sorted((node for node in new if node.next_functions), key=levels.__getitem__, reverse=True))


def release_unused() -> None:
    """Lets go of the anchors that nothing else refers to. torch holds a reference of its own while anything does."""
    for place in reversed(range(len(_anchors))):
        if sys.getrefcount(_anchors[place]) <= 2:
            del _anchors[place]


@atexit.register
def _keep_for_good() -> None:
    """At exit this list may be freed before the loss that leads to its nodes."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_anchors))
