"""Records the autograd graph of each backward pass, and what every node receives and emits."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

import torch

from recorder.capture.gate import Gate
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.graph import ForwardOp, Graph, NodeState
from recorder.capture.ledger.modules import Modules
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.values import Values
from recorder.capture.steps.marks import Marks
from recorder.capture.trails.meetings import Meetings
from recorder.capture.trails.trained import Trained
from recorder.internals import deep_graphs
from recorder.internals.private import never_compiled
from recorder.internals.sharding import gathered_parameters
from recorder.loop.framework import Framework
from recorder.loop.frameworks.megatron import main_gradient
from recorder.loop.listener import Backward, Listener
from recorder.loop.loop import Loop
from recorder.loop.steps import Steps
from recorder.stacks.variables import variable_name
from recorder.tracefile.schema import NO_ROW, NO_TEXT, MarkFlag, Role

_pack_node, _pack_edge, _pack_gradient = packer("nodes"), packer("edges"), packer("gradients")
_THREAD = "nananalyze_thread"
_NO_SEQUENCE = 2**64 - 1  # of a node that no op made, such as an `Error`
_UNKNOWN_MAKER = ForwardOp(0, NO_ROW, NO_TEXT, NO_TEXT)


def note_if_backward_is_unseen(gate: Gate, loop: Loop, stack: object) -> None:
    """Call for an op. The program may hold the engine from before the recording, or call it from C++."""
    if torch._C._current_graph_task_id() != -1 and not loop.backward_depth:
        gate.caveats.unseen_backward()


@dataclass(eq=False)
class Autograd(Listener):
    _gate: Gate
    _rows: Rows
    _values: Values
    _backlog: Backlog
    _graph: Graph
    _modules: Modules
    _marks: Marks
    _steps: Steps
    _meetings: Meetings
    _trained: Trained

    def __post_init__(self) -> None:
        self._first_sequence = math.inf  # of the oldest node in the running pass
        self._counters: dict[Backward, dict[int, int]] = {}  # each thread's count of nodes when a recorded pass began
        self._handles: list[Any] = []
        self._leaves: list[torch.Tensor] = []
        self._gathered_names: set[int] = set()
        self._gradients_are_taken = False

    def begin_step(self) -> None:
        deep_graphs.release_unused()

    def framework_called(self, framework: Framework) -> None:
        self._gradients_are_taken |= framework.takes_gradients

    def before_backward(self, backward: Backward) -> None:
        if self._gate.is_recording:
            self._counters[backward] = {thread: ops.last_counter for thread, ops in self._graph.forward_ops.items()}
            self._gate.safely(self._enter, backward)

    def backward_on_another_thread(self) -> None:
        if self._gate.is_recording:
            self._gate.safely(self._gate.caveats.another_thread)

    def backward_raised(self, error: Exception) -> None:
        """Such as anomaly mode's, which the program may catch."""
        if self._counters:
            self._gate.safely(self._meetings.raised, error)

    def after_backward(self, backward: Backward) -> None:
        safely = self._gate.safely
        if (counters := self._counters.pop(backward, None)) is None:
            return
        if backward.has_finished and len(self._graph.forward_ops) > 1:
            safely(self._tag_new_nodes, backward.result, counters)
        leaves = [] if backward.is_nested else self._release_graph()
        if leaves and backward.has_finished and backward.accumulates:
            safely(self._mark_gradients, leaves)
        if leaves and backward.has_finished and self._steps.counts_module_calls and not backward.creates_graph:
            safely(self._steps.after_backward, leaves)

    def _enter(self, backward: Backward) -> None:
        if not backward.is_nested:
            deep_graphs.release_unused()
            self._steps.before_work()
            self._first_sequence = math.inf
        loss = self._rows.strings.id_of("loss")
        for root in backward.roots:
            if isinstance(root, torch.Tensor):
                self._marks.add(Role.ROOT, loss, root, MarkFlag.NESTED if backward.is_nested else 0)
        self._add_graph(backward.nodes(), backward.is_nested)
        if not backward.is_nested:
            stacks = {state.maker.stack_id for state in self._graph.nodes.values()}
            self._backlog.when_measured(partial(self._note_pass, stacks, self._first_sequence))
            self._trained.number += 1
            self._meetings.after_op()

    def _note_pass(self, stacks: set[int], first_sequence: float) -> None:
        self._trained.add_lines(stacks)
        self._meetings.backward_begins(first_sequence)

    def _add_graph(self, roots: list[Any], is_nested: bool) -> None:
        rows, nodes = self._rows, self._graph.nodes
        unvisited = [root for root in dict.fromkeys(roots) if root not in nodes]
        for root in unvisited:
            self._add_node(root, is_nested)
        while unvisited:
            node = unvisited.pop()
            index = nodes[node].index
            for slot, (target, target_slot) in enumerate(node.next_functions):
                if target is not None:
                    if target not in nodes:
                        self._add_node(target, is_nested)
                        unvisited.append(target)
                    rows.edges += _pack_edge(index, slot, nodes[target].index, target_slot)

    def _add_node(self, node: Any, is_nested: bool) -> None:
        rows, name = self._rows, node.name()
        if name.endswith("AccumulateGrad"):
            name, sequence, maker = "AccumulateGrad", NO_ROW, _UNKNOWN_MAKER
            # A nested pass also ends in stand-ins, such as the inputs that a checkpoint detached.
            if not is_nested or isinstance(node.variable, torch.nn.Parameter):
                self._leaves.append(node.variable)
                if self._gradients_are_taken:
                    self._handles.append(node.register_prehook(partial(self._before_accumulation, node.variable)))
            if "torch.distributed.fsdp" in sys.modules:
                self._name_if_gathered(node.variable)
            leaf = self._values.read(node.variable, False).index
        elif node._sequence_nr() == _NO_SEQUENCE:
            name, sequence, leaf, maker = name.removeprefix("torch::autograd::"), NO_ROW, NO_ROW, _UNKNOWN_MAKER
        else:
            sequence, leaf = node._sequence_nr(), NO_ROW
            if sequence < self._first_sequence:
                self._first_sequence = sequence
            name, maker = name.removeprefix("torch::autograd::"), self._maker_of(node, sequence, name)
        steps_back = 0 if maker is _UNKNOWN_MAKER else rows.step - maker.step
        state = NodeState(rows.node_count, maker)
        name_id = self._rows.strings.id_of(name)
        rows.nodes += _pack_node(name_id, sequence, steps_back, maker.index, maker.stack_id, maker.module_id, leaf)
        rows.node_count += 1
        self._graph.nodes[node] = state
        self._handles.append(node.register_hook(partial(self._after_node, state)))

    def _tag_new_nodes(self, gradients: Sequence[Any] | None, counters: dict[int, int]) -> None:
        """With `create_graph`, a device's thread has made nodes whose numbers this thread has used too."""
        tables = self._graph.forward_ops.items()
        made = {thread: range(counters.get(thread, 0), table.last_counter) for thread, table in tables}
        gradients = [*(gradients or ()), *(leaf.grad for leaf in self._leaves)]
        unvisited = [gradient.grad_fn for gradient in gradients if gradient is not None]
        while unvisited:
            node = unvisited.pop()
            if node is not None and node not in self._graph.nodes and _THREAD not in node.metadata:
                node.metadata[_THREAD] = next((each for each in made if node._sequence_nr() in made[each]), None)
                unvisited += (target for target, _ in node.next_functions)

    def _maker_of(self, node: Any, sequence: int, name: str) -> ForwardOp:
        # Each thread numbers its nodes from 0. Most are made by the thread that starts the pass.
        thread = node.metadata.get(_THREAD) if len(self._graph.forward_ops) > 1 else None
        own = self._graph.forward_ops.get(thread or get_ident())
        for table in (own, *self._graph.forward_ops.values()):
            if table is not None and (maker := table.maker_of(sequence, name)):
                return maker
        return _UNKNOWN_MAKER

    @never_compiled
    def _after_node(self, state: NodeState, emitted: Sequence[Any], received: Sequence[Any]) -> None:
        state.has_returned = True
        self._gate.safely(self._add_gradients, state.index, received, emitted)

    @never_compiled
    def _before_accumulation(self, leaf: torch.Tensor, received: Sequence[Any]) -> None:
        """The last sight of a gradient that ZeRO moves to its buckets, and drops if it skips the update."""
        self._gate.safely(lambda: self._marks.add(Role.GRADIENT, self._name_of(leaf), received[0]))

    def _add_gradients(self, index: int, received: Sequence[Any], emitted: Sequence[Any]) -> None:
        rows, read = self._rows, self._values.look
        for is_emitted, gradients in enumerate((received, emitted)):
            for slot, gradient in enumerate(gradients):
                if gradient is not None:
                    row = _pack_gradient(index, is_emitted, slot, read(gradient).index)
                    rows.gradients += row

    def _release_graph(self) -> list[torch.Tensor]:
        for handle in self._handles:
            handle.remove()
        self._gate.safely(deep_graphs.anchor, self._graph.nodes)
        leaves = self._leaves
        self._handles, self._leaves, self._graph.nodes = [], [], {}
        return leaves

    def _name_if_gathered(self, leaf: torch.Tensor) -> None:
        values = self._values
        if isinstance(leaf, torch.nn.Parameter) and not values.storage_of(leaf).names:
            for gathered, path in gathered_parameters(self._modules.roots()):
                self._gathered_names.add(name := self._rows.strings.id_of(f"{path} (gathered)"))
                values.give_name(gathered, name)

    def _mark_gradients(self, leaves: list[torch.Tensor]) -> None:
        for leaf in {id(leaf): leaf for leaf in leaves}.values():
            name = self._name_of(leaf)
            was_moved = self._gradients_are_taken or name in self._gathered_names  # by ZeRO, or by FSDP to the shard
            if (gradient := main_gradient(leaf)) is not None:
                self._marks.add(Role.GRADIENT, name, gradient)
            elif not was_moved or leaf.grad is not None:
                self._marks.add_gradient(leaf, name)

    def _name_of(self, leaf: torch.Tensor) -> int:
        name = self._values.name_of(self._values.read(leaf, False))
        if not name and (name := self._rows.strings.id_of(variable_name(leaf))):
            self._values.give_name(leaf, name)
        return name
