"""Records the autograd graph of each backward pass, and what every node receives and emits."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from recorder.capture.ledger.graph import ForwardOp, ForwardOps
from recorder.capture.ledger.rows import packer
from recorder.capture.ledger.sites import PHASE_MARKERS
from recorder.internals import deep_graphs
from recorder.internals.patches import Patches
from recorder.internals.private import is_tracing, never_compiled
from recorder.internals.sharding import gathered_parameters
from recorder.stacks.variables import variable_name
from recorder.tracefile.schema import NO_ROW, NO_TEXT, MarkFlag, Phase, Role

if TYPE_CHECKING:
    from recorder.session import Session

node_counter = torch._C._autograd._get_sequence_nr
_autograd: Any = torch.autograd
_pack_node, _pack_edge, _pack_gradient = packer("nodes"), packer("edges"), packer("gradients")
_THREAD = "nananalyze_thread"
_NO_SEQUENCE = 2**64 - 1  # of a node that no op made, such as an `Error`
_UNKNOWN_MAKER = ForwardOp(0, NO_ROW, NO_TEXT, NO_TEXT)


class NodeState:
    __slots__ = ("has_returned", "index", "maker")

    def __init__(self, index: int, maker: ForwardOp) -> None:
        self.index = index
        self.maker = maker
        self.has_returned = False


class Autograd:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.depth = 0  # of nested backward passes
        self.nodes: dict[Any, NodeState] = {}  # of the running pass
        self.forward_ops: dict[int, ForwardOps] = {}  # by thread
        self._first_sequence = math.inf  # of the oldest node in the running pass
        self._handles: list[Any] = []
        self._leaves: list[torch.Tensor] = []
        self._gathered_names: set[int] = set()
        self._patches = Patches()
        self._run_engine = _autograd._engine_run_backward

    def install(self) -> None:
        # No public hook sees the roots of every backward pass.
        self.forward_ops = {get_ident(): ForwardOps(node_counter())}
        self._run_engine = _autograd._engine_run_backward
        self._patches.apply(_autograd, "_engine_run_backward", self._run_backward)

    def remove(self) -> None:
        self._patches.undo()

    def end_step(self) -> None:
        deep_graphs.release_unused()
        for table in self.forward_ops.values():
            table.end_step()

    @never_compiled
    def _run_backward(self, t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if not session.sees_this_thread() or is_tracing():
            return self._run_engine(t_outputs, *args, **kwargs)
        session.safely(self._enter, t_outputs)
        counters = {thread: table.last_counter for thread, table in self.forward_ops.items()}
        self.depth += 1
        try:
            result = self._run_engine(t_outputs, *args, **kwargs)
            if len(self.forward_ops) > 1:
                session.safely(self._tag_new_nodes, result, counters)
        except Exception as error:
            session.safely(session.note_error, error)  # anomaly mode's, which the program may catch
            raise
        finally:
            self.depth -= 1
            leaves = [] if self.depth else self._release_graph()
        if kwargs.get("accumulate_grad"):
            session.safely(self._mark_gradients, leaves)
        if leaves and session.steps.counts_module_calls and not kwargs.get("create_graph", args[2:3] == (True,)):
            session.safely(session.steps.after_backward, leaves)
        return result

    def _enter(self, outputs: Sequence[Any]) -> None:
        session = self._session
        if not self.depth:
            deep_graphs.release_unused()
            session.steps.before_work()
            self._first_sequence = math.inf
        loss = session.strings.id_of("loss")
        for output in outputs:
            if isinstance(output, torch.Tensor):
                session.marks.add(Role.ROOT, loss, output, MarkFlag.NESTED if self.depth else 0)
        roots = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
        self._add_graph([root for root in roots if root is not None])
        if not self.depth:
            stacks = {state.maker.stack_id for state in self.nodes.values()}
            session.values.when_measured(partial(self._note_pass, stacks, self._first_sequence))
            session.trained.number += 1
            session.meetings.after_op()

    def _note_pass(self, stacks: set[int], first_sequence: float) -> None:
        self._session.trained.add_lines(stacks)
        self._session.meetings.backward_begins(first_sequence)

    def _add_graph(self, roots: list[Any]) -> None:
        rows, nodes = self._session.rows, self.nodes
        unvisited = [root for root in dict.fromkeys(roots) if root not in nodes]
        for root in unvisited:
            self._add_node(root)
        while unvisited:
            node = unvisited.pop()
            index = nodes[node].index
            for slot, (target, target_slot) in enumerate(node.next_functions):
                if target is not None:
                    if target not in nodes:
                        self._add_node(target)
                        unvisited.append(target)
                    rows.edges += _pack_edge(index, slot, nodes[target].index, target_slot)

    def _add_node(self, node: Any) -> None:
        session, name = self._session, node.name()
        rows = session.rows
        if name.endswith("AccumulateGrad"):
            name, sequence, maker = "AccumulateGrad", NO_ROW, _UNKNOWN_MAKER
            # A nested pass also ends in stand-ins, such as the inputs that a checkpoint detached.
            if not self.depth or isinstance(node.variable, torch.nn.Parameter):
                self._leaves.append(node.variable)
            if "torch.distributed.fsdp" in sys.modules:
                self._name_if_gathered(node.variable)
            leaf = session.values.read(node.variable, False).index
        elif node._sequence_nr() == _NO_SEQUENCE:
            name, sequence, leaf, maker = name.removeprefix("torch::autograd::"), NO_ROW, NO_ROW, _UNKNOWN_MAKER
        else:
            sequence, leaf = node._sequence_nr(), NO_ROW
            if sequence < self._first_sequence:
                self._first_sequence = sequence
            name, maker = name.removeprefix("torch::autograd::"), self._maker_of(node, sequence, name)
        steps_back = 0 if maker is _UNKNOWN_MAKER else rows.step - maker.step
        state = NodeState(rows.node_count, maker)
        name_id = session.strings.id_of(name)
        rows.nodes += _pack_node(name_id, sequence, steps_back, maker.index, maker.stack_id, maker.module_id, leaf)
        rows.node_count += 1
        self.nodes[node] = state
        self._handles.append(node.register_hook(partial(self._after_node, state)))

    def _tag_new_nodes(self, gradients: Sequence[Any] | None, counters: dict[int, int]) -> None:
        """With `create_graph`, a device's thread has made nodes whose numbers this thread has used too."""
        tables = self.forward_ops.items()
        made = {thread: range(counters.get(thread, 0), table.last_counter) for thread, table in tables}
        gradients = [*(gradients or ()), *(leaf.grad for leaf in self._leaves)]
        unvisited = [gradient.grad_fn for gradient in gradients if gradient is not None]
        while unvisited:
            node = unvisited.pop()
            if node is not None and node not in self.nodes and _THREAD not in node.metadata:
                node.metadata[_THREAD] = next((each for each in made if node._sequence_nr() in made[each]), None)
                unvisited += (target for target, _ in node.next_functions)

    def _maker_of(self, node: Any, sequence: int, name: str) -> ForwardOp:
        # Each thread numbers its nodes from 0. Most are made by the thread that starts the pass.
        thread = node.metadata.get(_THREAD) if len(self.forward_ops) > 1 else None
        own = self.forward_ops.get(thread or get_ident())
        for table in (own, *self.forward_ops.values()):
            if table is not None and (maker := table.maker_of(sequence, name)):
                return maker
        return _UNKNOWN_MAKER

    @never_compiled
    def _after_node(self, state: NodeState, emitted: Sequence[Any], received: Sequence[Any]) -> None:
        state.has_returned = True
        self._session.safely(self._add_gradients, state.index, received, emitted)

    def _add_gradients(self, index: int, received: Sequence[Any], emitted: Sequence[Any]) -> None:
        rows, read = self._session.rows, self._session.values.look
        for is_emitted, gradients in enumerate((received, emitted)):
            for slot, gradient in enumerate(gradients):
                if gradient is not None:
                    row = _pack_gradient(index, is_emitted, slot, read(gradient).index)
                    rows.gradients += row

    def _release_graph(self) -> list[torch.Tensor]:
        for handle in self._handles:
            handle.remove()
        self._session.safely(deep_graphs.anchor, self.nodes)
        leaves = self._leaves
        self._handles, self._leaves, self.nodes = [], [], {}
        return leaves

    def _name_if_gathered(self, leaf: torch.Tensor) -> None:
        session, values = self._session, self._session.values
        if isinstance(leaf, torch.nn.Parameter) and not values.storage_of(leaf).names:
            for gathered, path in gathered_parameters(root for root, _, _ in session.modules._live_roots()):
                self._gathered_names.add(name := session.strings.id_of(f"{path} (gathered)"))
                values.give_name(gathered, name)

    def _mark_gradients(self, leaves: list[torch.Tensor]) -> None:
        session = self._session
        for leaf in {id(leaf): leaf for leaf in leaves}.values():
            name = session.values.name_of(session.values.read(leaf, False))
            if not name and (name := session.strings.id_of(variable_name(leaf))):
                session.values.give_name(leaf, name)
            if name not in self._gathered_names or leaf.grad is not None:  # FSDP has moved it to the shard
                session.marks.add_gradient(leaf, name)


PHASE_MARKERS[Autograd._run_backward.__code__] = Phase.BACKWARD
