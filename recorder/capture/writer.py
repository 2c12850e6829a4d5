"""The one writer of op rows, for every hook. It runs for each op, so much of it has a twin in C: see fastpath/."""

import struct
import sys
from dataclasses import dataclass
from hashlib import blake2b
from threading import get_ident
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from recorder.capture.evidence.evidence import Evidence
from recorder.capture.gate import Gate
from recorder.capture.ledger.arguments import arguments_by_name, form_of, split, tensors_in
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.graph import ForwardOp, ForwardOps, Graph, node_counter
from recorder.capture.ledger.modules import Modules
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.storages import Value
from recorder.capture.ledger.values import Values
from recorder.capture.steps.stepper import Stepper
from recorder.capture.trails.trails import Trails
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved, is_tracing
from recorder.loop.loop import Loop
from recorder.stacks.sites import Sites
from recorder.tracefile.schema import NO_ROW, NO_TEXT, OperandFlag, OpFlag, Phase, ValueFlag

OPS_PER_FLUSH = 4096  # what a kill can cost of a long step
_LONGEST_LITERAL = 4096
_CALLER_DEPTH = 3  # begin, handle, __torch_dispatch__, and then the frame that called the op
_READ, _WRITTEN, _REQUIRES_GRAD = int(OperandFlag.READ), int(OperandFlag.WRITTEN), int(OperandFlag.REQUIRES_GRAD)
_EXPECTED, _RAISED, _ACCUMULATES = int(OpFlag.EXPECTED), int(OpFlag.RAISED), int(OpFlag.ACCUMULATES)
_BACKWARD, _OPTIMIZER = int(Phase.BACKWARD), int(Phase.OPTIMIZER)
_pack_op, _pack_operand, _pack_generator = packer("ops"), packer("operands"), packer("generators")

Output = tuple[Value, bool]  # with whether the op made its elements


@dataclass(eq=False)
class OpWriter:
    """A hook calls `begin` before an op, and afterwards one of `finish`, `write` and `refuse`."""

    _gate: Gate
    _loop: Loop
    _rows: Rows
    _values: Values
    _backlog: Backlog
    _graph: Graph
    _sites: Sites
    _modules: Modules
    _evidence: Evidence
    _trails: Trails
    _stepper: Stepper

    def begin(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        call = Call()
        call.operator, call.args, call.kwargs, call.counter = operator, args, kwargs, node_counter()
        call.tensors, call.scalars, call.results, call.lanes = [], [], [], []
        key = split((*args, *kwargs.values()) if kwargs else args, call.tensors, call.scalars)
        if is_tracing() or FakeTensor in map(type, call.tensors):
            return None  # shape inference, not the run
        call.form = form = form_of(operator, key, tuple(kwargs), self._rows.strings)

        call.site = site = self._sites.site_of(sys._getframe(_CALLER_DEPTH - 1).f_back)
        steps = self._stepper.steps
        if steps.end_is_due and site.phase != _OPTIMIZER and not operator.only_reads_out:
            steps.end_if_due()
        if steps.counts_module_calls and site.outermost_call_depth is not None:
            steps.inside_outermost_module(sys._getframe(_CALLER_DEPTH + site.outermost_call_depth))
        call.module_id = NO_TEXT
        if site.module_depth is not None:
            call.module_id = self._modules.name_in(sys._getframe(_CALLER_DEPTH + site.module_depth), site)

        if operator.is_custom and form.written:
            call.form = form = form.without_reading(self._unwritten(call.tensors, form.written))
        read = self._values.read
        call.inputs = [read(each, access & _READ != 0) for each, access in zip(call.tensors, form.access, strict=True)]
        if operator.needs_launch and self._backlog.is_pending:
            self._launch_before(call)
        call.originals = self._evidence.copy_originals(call) if form.written else None
        call.generator_state = _generator_state(call) if operator.is_random else None
        return call

    def finish(self, call: Call, result: Any) -> None:
        """For an op whose outputs follow from its schema and its result."""
        if call.form.is_non_blocking and _arrives_later(call, result):
            self.write(call, [(self._values.unmeasured(result), True)])
            return
        outputs = self._declare_outputs(call, result)
        call.index, call.outputs = self._rows.op_count, [value for value, _ in outputs]
        if any(value.kinds for value in call.outputs) or self._evidence.has_requests or self._backlog.is_pending:
            self._gate.safely(self._evidence.examine, call)
        self.write(call, outputs)
        if call.operator.updates_scale:
            self._note_scaler_update(scale=call.inputs[0], found_inf=call.inputs[2])
        if self._backlog.is_pending:
            self._limit_backlog(call, result)

    def write(self, call: Call, outputs: list[Output], flags: int = 0) -> None:
        """For an op whose outputs the hook has worked out itself."""
        call.index, call.outputs = self._rows.op_count, [value for value, _ in outputs]
        packed = b"".join([_pack_operand(value.index, _WRITTEN if is_made else 0) for value, is_made in outputs])
        self._write_row(call, packed, flags)
        if self._trails.concerns(call) or any(value.kinds for value in call.outputs):
            self._trails.follow(call)
        if (call.index + 1) % OPS_PER_FLUSH == 0:
            self._stepper.flush()

    def refuse(self, call: Call) -> None:
        """For an op that has raised."""
        call.outputs, call.results, call.lanes, call.index = [], [], [], self._rows.op_count
        self._write_row(call, b"", _RAISED)
        self._trails.follow_refusal(call)

    def frees_memory_for(self, call: Call) -> bool:
        """For an op that has run out of memory. Gives up the tensors that are held, if it can be run again."""
        if call.form.written or not self._backlog.is_pending:
            return False
        self._gate.safely(self._backlog.settle)
        return True

    def _launch_before(self, call: Call) -> None:
        """An assertion in a kernel ends the device's context, and with it the summaries and the tensors."""
        if call.operator.facts.refuses and any(map(self._backlog.is_waiting, call.inputs)):
            self._backlog.settle()
        else:
            self._backlog.launch()

    def _unwritten(self, tensors: list[torch.Tensor], places: list[int]) -> tuple[int, ...]:
        """A custom op's schema cannot say that an argument only takes a result, but fresh memory shows it."""
        return tuple(place for place in places if self._values.storage_of(tensors[place]).flags & ValueFlag.UNWRITTEN)

    def _declare_outputs(self, call: Call, result: Any) -> list[Output]:
        values, operator = self._values, call.operator
        call.results = tensors_in(result)
        call.lanes = list(range(len(call.results)))
        returned, written = set(map(id, call.results)), {id(call.tensors[place]): place for place in call.form.written}
        for identity, place in written.items():
            if identity not in returned:
                call.results.append(call.tensors[place])
                call.lanes.append(call.form.lanes[place])
        outputs: list[Output] = []
        for tensor in call.results:
            if id(tensor) in written:
                outputs.append((values.written(tensor), True))
            elif operator.adopts_storage:
                outputs.append((values.adopted(tensor), False))
            elif operator.lifts and _may_be_literal(tensor):
                outputs.append((values.read(tensor), False))
            else:
                outputs.append(values.returned(tensor, operator, call.tensors, call.inputs))
        return outputs

    def _limit_backlog(self, call: Call, result: Any) -> None:
        if call.operator.hands_over:
            self._trails.catch_up(call, result)
        self._backlog.make_room()

    def _note_scaler_update(self, scale: Value, found_inf: Value) -> None:
        self._backlog.settle()
        if scale.measurement and found_inf.measurement:
            self._rows.add_scaler_note(scale.measurement.peak, skipped=found_inf.measurement.peak > 0)

    def _write_row(self, call: Call, output_rows: bytes, flags: int) -> None:
        rows, graph, site, operator = self._rows, self._graph, call.site, call.operator
        grad_enabled = torch.is_grad_enabled()
        flags |= site.flags | grad_enabled | (_EXPECTED if self._gate.expected_depth else 0)
        phase, node_index, stack_id, module_id = site.phase, NO_ROW, site.stack_id, call.module_id
        if self._loop.backward_depth and phase != _OPTIMIZER:
            phase = _BACKWARD
            flags |= site.own_flags
            if node := graph.nodes.get(torch._C._current_autograd_node()):
                node_index = node.index
                flags |= _ACCUMULATES if node.has_returned else 0
                if not site.own_flags:  # a node that this op makes belongs to the same forward line
                    stack_id, module_id = node.maker.stack_id or stack_id, module_id or node.maker.module_id

        forward_ops = graph.forward_ops.get(get_ident())
        if forward_ops is None:
            forward_ops = graph.forward_ops[get_ident()] = ForwardOps(call.counter - 1)
        writes = grad_enabled and bool(call.form.written)
        if writes or call.counter != forward_ops.last_counter:
            maker = ForwardOp(rows.step, call.index, stack_id, module_id)
            forward_ops.add(call.counter, maker, writes, operator.is_clone)

        operands = b""
        for tensor, value, access in zip(call.tensors, call.inputs, call.form.access, strict=True):
            operands += _pack_operand(value.index, access | _REQUIRES_GRAD if tensor.requires_grad else access)
        scalars = struct.pack(f"<{len(call.scalars)}d", *call.scalars) if call.scalars else b""
        counts = len(call.inputs), len(call.outputs), len(call.scalars)
        row = _pack_op(
            operator.string_id, call.form.string_id, site.stack_id, call.module_id, node_index, *counts, phase, flags
        )
        rows.operands += operands + output_rows
        rows.scalars += scalars
        rows.ops += row
        rows.op_count += 1
        if call.generator_state is not None:
            digest = int.from_bytes(blake2b(call.generator_state, digest_size=8).digest(), "little")
            rows.generators += _pack_generator(call.index, digest)


def _arrives_later(call: Call, result: Any) -> bool:
    """A copy from a device into pinned memory returns before its elements are there."""
    return isinstance(result, torch.Tensor) and result.is_cpu and not all(tensor.is_cpu for tensor in call.tensors)


def _may_be_literal(lifted: torch.Tensor) -> bool:
    """A few Python numbers, unlike a NumPy array, whose memory may be mapped from a file or filled later."""
    return lifted.is_floating_point() and lifted.numel() <= _LONGEST_LITERAL and lifted.untyped_storage().resizable()


def _generator_state(call: Call) -> bytes | None:
    """The state of the generator that a random op is about to draw from."""
    given = arguments_by_name(call.operator, call.args, call.kwargs)
    if "dropout_p" in call.form.arguments and not given.get("dropout_p"):  # attention that draws nothing
        return None
    device = torch.device(given.get("device") or (call.tensors[0].device if call.tensors else "cpu"))
    with Unobserved():
        if given.get("generator") is not None:
            state = given["generator"].get_state()
        elif device.type == "cpu":
            state = torch.get_rng_state()
        elif hasattr(backend := getattr(torch, device.type, None), "get_rng_state"):
            state = backend.get_rng_state(device)  # type: ignore[union-attr]
        else:
            return None
        return bytes(state.numpy())
