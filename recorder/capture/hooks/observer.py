"""Sees each op that passes the dispatcher, and runs it. `handle` has a twin in C: see fastpath/."""

from dataclasses import dataclass
from typing import Any

import torch

from recorder.capture.gate import Gate
from recorder.capture.hooks.collectives import Collectives
from recorder.capture.ledger.calls import Call
from recorder.capture.writer import OpWriter
from recorder.internals.devices import current_stream
from recorder.internals.dispatch import run_with_keys, with_numbers_as_tensors
from recorder.internals.operators import Operator
from recorder.tracefile.strings import Strings


@dataclass(eq=False)
class Observer:
    _gate: Gate
    _strings: Strings
    _writer: OpWriter
    _collectives: Collectives

    def __post_init__(self) -> None:
        self._operators: dict[int, Operator] = {}  # by id, since an overload's own hash is Python code

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gate, call = self._gate, None
        try:
            operator = self.operator_of(func)
            args = with_numbers_as_tensors(operator, args)
        except Exception as error:
            gate.report_fault(error)
            return func(*args, **kwargs)
        if gate.is_recording and not operator.is_ignored:
            if operator.is_diverted:
                return self._collectives.handle(operator, args, kwargs)
            try:
                with gate.lock:
                    call = self._writer.begin(operator, args, kwargs)
            except Exception as error:
                gate.report_fault(error)
            if gate.before_op is not None and call is not None:
                gate.before_op(operator.name)
        try:
            try:
                result = _run(operator, call, args, kwargs)
            except torch.OutOfMemoryError:
                if call is None or not self._writer.frees_memory_for(call):
                    raise
                result = _run(operator, call, args, kwargs)
            if call is not None and operator.facts.refuses:
                _wait_for_refusal(call)
        except Exception:
            if call is not None:
                gate.safely(self._writer.refuse, call)
            raise
        if call is not None:
            try:
                with gate.lock:
                    self._writer.finish(call, result)
            except Exception as error:
                gate.report_fault(error)
        return result

    def operator_of(self, func: Any) -> Operator:
        if id(func) not in self._operators:
            self._operators[id(func)] = Operator(func, self._strings)
        return self._operators[id(func)]


def _run(operator: Operator, call: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator.is_ignored or (operator.runs_bare and call and all(value.layout.is_plain for value in call.inputs)):
        return operator.call(*args, **kwargs)
    return run_with_keys(operator, args, kwargs)


def _wait_for_refusal(call: Call) -> None:
    """A kernel's assertion would otherwise be raised by some later op, and the nan that caused it go unblamed."""
    for value in call.inputs:
        storage, extent = value.storage(), value.layout.extent
        is_suspect = value.kinds or (storage and storage.trail)
        if is_suspect and extent and value.layout.is_late and (stream := current_stream(extent.device)):
            stream.synchronize()
            return
