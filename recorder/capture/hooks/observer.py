"""Sees each op that passes the dispatcher, and runs it. `handle` has a twin in C: see fastpath/."""

from dataclasses import dataclass
from typing import Any

from recorder.capture.gate import Gate
from recorder.capture.hooks.collectives import Collectives
from recorder.capture.writer import OpWriter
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
            if operator.is_ignored or (operator.runs_bare and call and all(v.layout.is_plain for v in call.inputs)):
                result = operator.call(*args, **kwargs)
            else:
                result = run_with_keys(operator, args, kwargs)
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
