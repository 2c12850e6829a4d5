"""The hot path: sees each op, runs it, and writes its row. Some methods have a twin in C: see native.py."""

from __future__ import annotations

import struct
import sys
from hashlib import blake2b
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from recorder.capture.hooks.autograd import node_counter
from recorder.capture.ledger.arguments import new_form, split
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.graph import ForwardOp, ForwardOps
from recorder.capture.ledger.rows import packer
from recorder.internals.dispatch import run_with_keys, with_numbers_as_tensors
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved
from recorder.tracefile.schema import NO_ROW, NO_TEXT, OperandFlag, OpFlag, Phase

if TYPE_CHECKING:
    from recorder.session import Session

_OPS_PER_FLUSH = 4096  # what a kill can cost of a long step
_LONGEST_LITERAL = 4096
_CALLER_DEPTH = 3  # _before, handle, __torch_dispatch__, and then the frame that called the op
_READ, _WRITTEN, _REQUIRES_GRAD = int(OperandFlag.READ), int(OperandFlag.WRITTEN), int(OperandFlag.REQUIRES_GRAD)
_EXPECTED, _RAISED, _ACCUMULATES = int(OpFlag.EXPECTED), int(OpFlag.RAISED), int(OpFlag.ACCUMULATES)
_BACKWARD, _OPTIMIZER = int(Phase.BACKWARD), int(Phase.OPTIMIZER)
_pack_op, _pack_operand, _pack_generator = packer("ops"), packer("operands"), packer("generators")
_current_node = torch._C._current_autograd_node
_current_fake_mode = torch._C._get_dispatch_mode
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class Observer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._operators: dict[int, Operator] = {}  # by id, since an overload's own hash is Python code

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        call = None
        try:
            operator = self._operators.get(id(func)) or self._new_operator(func)
            args = with_numbers_as_tensors(operator, args)
        except Exception as error:
            session.report_fault(error)
            return func(*args, **kwargs)
        if session.is_recording and not operator.is_ignored:
            if operator.is_diverted:
                return session.collectives.handle(operator, args, kwargs)
            try:
                with session.lock:
                    call = self._before(operator, args, kwargs)
            except Exception as error:
                session.report_fault(error)
            if session.before_op is not None and call is not None:
                session.before_op(operator.name)
        try:
            if operator.is_ignored or (operator.runs_bare and call and all(v.layout.is_plain for v in call.inputs)):
                result = operator.call(*args, **kwargs)
            else:
                result = run_with_keys(operator, args, kwargs)
        except Exception:
            if call is not None:
                session.safely(self._after_error, call)
            raise
        if call is not None:
            try:
                with session.lock:
                    self._after(call, result)
            except Exception as error:
                session.report_fault(error)
        return result

    def operator_of(self, func: Any) -> Operator:
        return self._operators.get(id(func)) or self._new_operator(func)

    def _new_operator(self, func: Any) -> Operator:
        operator = self._operators[id(func)] = Operator(func, self._session.strings)
        return operator

    def _before(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        session, call = self._session, Call()
        call.operator, call.args, call.kwargs, call.counter = operator, args, kwargs, node_counter()
        tensors = call.tensors = list[torch.Tensor]()
        call.scalars = []
        key = split((*args, *kwargs.values()) if kwargs else args, tensors, call.scalars)
        if _current_fake_mode(_FAKE) is not None or FakeTensor in map(type, tensors):
            return None  # shape inference, not the run
        keywords = tuple(kwargs)
        call.form = form = operator.forms.get((key, keywords)) or new_form(operator, key, keywords, session.strings)

        call.site = site = session.sites.site_of(sys._getframe(_CALLER_DEPTH - 1).f_back)
        steps = session.steps
        if steps.end_is_due and site.phase != _OPTIMIZER and not operator.only_reads_out:
            steps.end_if_due()
        if steps.counts_module_calls and site.outermost_call_depth is not None:
            steps.inside_outermost_module(sys._getframe(_CALLER_DEPTH + site.outermost_call_depth))
        call.module_id = NO_TEXT
        if site.module_depth is not None:
            call.module_id = session.sites.module_of(sys._getframe(_CALLER_DEPTH + site.module_depth), site)

        read = session.values.read
        call.inputs = [read(each, access & _READ != 0) for each, access in zip(tensors, form.access, strict=True)]
        call.originals = session.evidence.copy_originals(call) if form.written else None
        call.generator_state = _generator_state(call) if operator.is_random else None
        return call

    def _after(self, call: Call, result: Any) -> None:
        session, operator, form = self._session, call.operator, call.form
        values = session.values
        call.results = results = []
        if type(result) is torch.Tensor:
            results.append(result)
        elif result is not None:
            split((result,), results, [])
        call.lanes = list(range(len(results)))
        written = {id(call.tensors[place]): place for place in form.written}
        if written:
            returned = set(map(id, results))
            for identity, place in written.items():
                if identity not in returned:
                    results.append(call.tensors[place])
                    call.lanes.append(form.lanes[place])

        call.outputs = outputs = []
        rows = b""
        non_finite = 0
        for tensor in results:
            if id(tensor) in written:
                value, is_made = values.written(tensor), True
            elif operator.adopts_storage:
                value, is_made = values.adopted(tensor), False
            elif operator.lifts and _may_be_literal(tensor):
                value, is_made = values.read(tensor), False
            else:
                value, is_made = values.returned(tensor, operator, call.tensors, call.inputs)
            outputs.append(value)
            rows += _pack_operand(value.index, _WRITTEN if is_made else 0)
            if is_made and value.measurement:
                non_finite |= value.measurement[1]

        call.index = session.rows.op_count
        if non_finite or session.evidence.has_requests:
            session.safely(session.evidence.examine, call)
        self._write_row(call, rows, 0)
        if session.trails.concerns(call) or non_finite:
            session.trails.follow(call)
        if operator.updates_scale:
            session.optimizers.note_scaler_update(call.inputs[0], call.inputs[2])
        if call.index % _OPS_PER_FLUSH == _OPS_PER_FLUSH - 1:
            session.flush()

    def _after_error(self, call: Call) -> None:
        call.outputs, call.results, call.lanes, call.index = [], [], [], self._session.rows.op_count
        self._write_row(call, b"", _RAISED)
        self._session.trails.follow_refusal(call)

    def _write_row(self, call: Call, output_rows: bytes, flags: int) -> None:
        session, site, operator = self._session, call.site, call.operator
        rows, autograd = session.rows, session.autograd
        grad_enabled = torch.is_grad_enabled()
        flags |= site.flags | grad_enabled | (_EXPECTED if session.expected_depth else 0)
        phase, node_index, stack_id, module_id = site.phase, NO_ROW, site.stack_id, call.module_id
        if autograd.depth and phase != _OPTIMIZER:
            phase = _BACKWARD
            flags |= site.own_flags
            if node := autograd.nodes.get(_current_node()):
                node_index = node.index
                flags |= _ACCUMULATES if node.has_returned else 0
                if not site.own_flags:  # a node that this op makes belongs to the same forward line
                    stack_id, module_id = node.maker.stack_id or stack_id, module_id or node.maker.module_id

        forward_ops = autograd.forward_ops.get(get_ident())
        if forward_ops is None:
            forward_ops = autograd.forward_ops[get_ident()] = ForwardOps(call.counter - 1)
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


def _may_be_literal(lifted: torch.Tensor) -> bool:
    """A few Python numbers, unlike a NumPy array, whose memory may be mapped from a file or filled later."""
    return lifted.is_floating_point() and lifted.numel() <= _LONGEST_LITERAL and lifted.untyped_storage().resizable()


def _generator_state(call: Call) -> bytes | None:
    """The state of the generator that a random op is about to draw from."""
    arguments = call.form.arguments
    names = [argument.name for argument in call.operator.arguments]
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    if "dropout_p" in arguments and not given.get("dropout_p"):  # attention that draws nothing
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
