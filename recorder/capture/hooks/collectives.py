"""Records collectives without ever waiting for one: what this rank put in, and where the result will land."""

from dataclasses import dataclass
from typing import Any

import torch

from recorder.capture.gate import Gate
from recorder.capture.hooks.deliveries import Deliveries
from recorder.capture.ledger.arguments import arguments_by_name, tensors_in
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Value
from recorder.capture.ledger.values import Values
from recorder.capture.writer import OpWriter
from recorder.internals.dispatch import run_with_keys
from recorder.internals.groups import Sequences, group_of
from recorder.internals.operators import Growth, Operator
from recorder.loop.steps import Steps
from recorder.tracefile.schema import OperandFlag, ValueFlag
from recorder.tracefile.strings import Strings

_READ, _WRITTEN = OperandFlag.READ, OperandFlag.WRITTEN
_PENDING = int(ValueFlag.PENDING)


class Collective(Operator):
    """An operator with the reads and writes that its schema omits. A broadcast's differ between ranks."""

    def __init__(self, func: Any, strings: Strings, *, is_root: bool) -> None:
        super().__init__(func, strings)
        self.growth = Growth.NEVER  # it cannot be replayed, so its operands are not worth copying
        self._is_root = is_root

    def access(self, name: str, given: dict[str, Any]) -> OperandFlag:
        if name.startswith("out") or self.facts.role == "receive":
            return _WRITTEN
        if self.facts.role == "broadcast":
            overwrites = self.name.split(".")[1].endswith("_")
            return _READ if self._is_root else _WRITTEN if overwrites else OperandFlag(0)
        if self.facts.role in ("reduce", "batch") or name in self.written_names:
            return _READ | _WRITTEN
        return _READ if name != "sparse_indices" else OperandFlag(0)


@dataclass(eq=False)
class Collectives:
    _gate: Gate
    _rows: Rows
    _values: Values
    _steps: Steps
    _writer: OpWriter

    def __post_init__(self) -> None:
        self._operators: dict[tuple[int, bool], Collective] = {}
        self._sequences = Sequences()
        self._deliveries = Deliveries()

    def install(self) -> None:
        """`Deliveries` waits for the first collective on the CPU."""

    def remove(self) -> None:
        self._deliveries.remove()

    def handle(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started: list[Call] = []
        self._gate.safely(self._start, operator, args, kwargs, started)
        try:
            result = run_with_keys(operator, args, kwargs)
        except Exception:
            for call in started:
                self._gate.safely(self._writer.refuse, call)
            raise
        for call in started:
            self._gate.safely(self._finish, call, result)
        return result

    def contributions(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors whose elements this rank is about to send."""
        given = arguments_by_name(operator, args, kwargs)
        own = self._on_this_rank(operator, given)
        return tensors_in([argument for name, argument in given.items() if own.access(name, given) & _READ])

    def _on_this_rank(self, operator: Operator, given: dict[str, Any]) -> Collective:
        root = given.get("root_rank", given.get("src"))
        is_root = operator.facts.role == "broadcast" and group_of(given).rank() == root
        key = (id(operator.func), is_root)
        if key not in self._operators:
            self._operators[key] = Collective(operator.func, self._rows.strings, is_root=is_root)
        return self._operators[key]

    def _start(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], started: list[Call]) -> None:
        given = arguments_by_name(operator, args, kwargs)
        own = self._on_this_rank(operator, given) if operator.is_collective else operator
        if call := self._writer.begin(own, args, kwargs):
            started.append(call)

    def _notes(self, call: Call) -> list[dict[str, Any]]:
        device = call.tensors[0].device if call.tensors else torch.device("cpu")
        # Ranks may differ in whether they were recording between two explicit steps.
        part = 2 * self._rows.step + self._steps.in_explicit_step
        given = arguments_by_name(call.operator, call.args, call.kwargs)
        return self._sequences.next(call.operator.facts.role, given, device, part)

    def _finish(self, call: Call, result: Any) -> None:
        values = self._values
        if not call.operator.is_collective:  # FSDP's copy of this rank's shard into its slice of the gather buffer
            shard, buffer = result
            self._writer.write(call, [(values.written(shard), True), (values.read(buffer, False), False)])
            return
        values.look = self._look
        if any(tensor.is_cpu for tensor in call.tensors):
            self._deliveries.install(self._gate.mode)
        inputs = set(map(id, call.tensors))
        made = [tensor for tensor in tensors_in(result) if id(tensor) not in inputs]
        targets = [*_overwritten(call), *(made if call.operator.facts.role not in ("send", "batch") else ())]
        for facts in self._notes(call):
            self._rows.add_note("collective", self._rows.op_count, facts)
        self._writer.write(call, [(values.written(tensor, _PENDING), True) for tensor in targets])

    def _look(self, tensor: torch.Tensor) -> Value:
        """A hook may look at a result before it is complete, so what it sees is never taken for what an op reads."""
        values = self._values
        value = values.read(tensor, False)
        if value.measured or not value.flags & _PENDING:
            return values.read(tensor)
        if not _awaits_result(tensor):
            value = values.read(tensor)
            values.forget(tensor)
        return value


def _overwritten(call: Call) -> list[torch.Tensor]:
    if call.operator.facts.role == "batch":
        given = arguments_by_name(call.operator, call.args, call.kwargs)
        return [tensor for kind, tensor in zip(given["op_list"], given["tensors"], strict=True) if "recv" in kind]
    return [call.tensors[place] for place in call.form.written]


def _awaits_result(tensor: torch.Tensor) -> bool:
    """Whether it is the result of a functional collective that nothing has waited for."""
    inner = getattr(tensor, "_local_tensor", tensor)
    return getattr(inner, "completed", True) is False
