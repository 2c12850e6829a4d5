"""The index of one step's autograd graph."""

from analyzer.reading.arrays import Groups
from analyzer.reading.model import Value
from analyzer.reading.step import Step, once_per_step
from recorder.tracefile.schema import NO_ROW


class Autograd:
    """Get one from `autograd`."""

    def __init__(self, step: Step) -> None:
        # From each `AccumulateGrad` node to the value whose gradient it collects.
        self.leaves = {node: leaf for node, leaf in enumerate(step.column("nodes", "leaf").tolist()) if leaf != NO_ROW}
        storages, offsets = step.column("values", "storage"), step.column("values", "offset")
        self._collectors = {(storages.item(leaf), offsets.item(leaf)): n for n, leaf in reversed(self.leaves.items())}
        self._senders, self._edges_by_target = step.column("edges", "node"), Groups(step.column("edges", "target"))

    def collector(self, leaf: Value) -> int | None:
        """The `AccumulateGrad` node of a leaf."""
        return self._collectors.get((leaf.storage, leaf.offset))

    def senders(self, node: int) -> list[int]:
        """The nodes that send it a gradient, once for each edge."""
        return list(self._senders[self._edges_by_target[node]].tolist())


autograd = once_per_step(Autograd)
