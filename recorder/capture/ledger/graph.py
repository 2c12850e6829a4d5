"""The autograd graph as the rows know it. A node finds the forward op that made it by its sequence number."""

from bisect import bisect_right
from typing import Any, NamedTuple

import torch

node_counter = torch._C._autograd._get_sequence_nr
_ENTRIES_KEPT = 8192  # beyond the last step's, for graphs that live through several steps


class ForwardOp(NamedTuple):
    step: int
    index: int  # type: ignore[assignment]
    stack_id: int
    module_id: int


class ForwardOps:
    """One thread's ops, each with the node counter as it stood when the op arrived."""

    def __init__(self, first_counter: int) -> None:
        self._first_counter = self.last_counter = first_counter
        self._counters: list[int] = []
        self._ops: list[ForwardOp] = []
        self._write_counters: list[int] = []
        self._writes: list[ForwardOp] = []
        self._last_was_clone = False
        self._step_start = 0

    def add(self, counter: int, op: ForwardOp, writes: bool, is_clone: bool) -> None:
        if counter != self.last_counter:
            self.last_counter = counter
            self._ops.append(op)
            self._counters.append(counter)
            self._last_was_clone = is_clone
        elif writes and self._last_was_clone:  # autograd copied the old value for the in-place op that follows
            self._ops[-1] = op
            self._last_was_clone = False
        if writes:
            self._writes.append(op)
            self._write_counters.append(counter)

    def maker_of(self, sequence: int, node_name: str) -> ForwardOp | None:
        if sequence < self._first_counter:
            return None
        if node_name.endswith("CopySlices"):  # made after its op
            place = bisect_right(self._write_counters, sequence) - 1
            return self._writes[place] if place >= 0 else None
        place = bisect_right(self._counters, sequence)
        return self._ops[place] if place < len(self._counters) else None

    def end_step(self) -> None:
        surplus = self._step_start - _ENTRIES_KEPT
        if surplus > _ENTRIES_KEPT:
            self._first_counter = self._counters[surplus - 1]
            del self._counters[:surplus], self._ops[:surplus]
        if len(self._writes) > 4 * _ENTRIES_KEPT:
            del self._write_counters[:-_ENTRIES_KEPT], self._writes[:-_ENTRIES_KEPT]
        self._step_start = len(self._counters)


class NodeState:
    __slots__ = ("has_returned", "index", "maker")

    def __init__(self, index: int, maker: ForwardOp) -> None:
        self.index = index
        self.maker = maker
        self.has_returned = False


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[Any, NodeState] = {}  # of the running backward pass
        self.forward_ops: dict[int, ForwardOps] = {}  # by thread

    def end_step(self) -> None:
        for table in self.forward_ops.values():
            table.end_step()
