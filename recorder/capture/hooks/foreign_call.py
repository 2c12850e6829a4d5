"""One call within which foreign kernels may run. Call inside `Unobserved`."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from recorder import stats
from recorder.capture.evidence import snapshots
from recorder.capture.ledger.arguments import arguments_by_name, tensors_in
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.storages import Storage, Value
from recorder.capture.ledger.values import Values
from recorder.capture.writer import OpWriter
from recorder.internals.operators import Operator
from recorder.internals.tensors import PLAIN_TYPES, memory_of, size_of
from recorder.stats import Elements, Measurement
from recorder.tracefile.schema import OperandFlag, ValueFlag
from recorder.tracefile.strings import Strings

_MAX_CHECKED_OPS = 200  # a function with more runs a part of the model, as one that checkpoints does
_MAX_BAD_TEMPORARIES = 8


@dataclass
class Ledger:
    strings: Strings
    values: Values
    backlog: Backlog
    writer: OpWriter
    budget: int
    operators: dict[str, Operator] = field(default_factory=dict)
    spares_inputs: dict[str, bool] = field(default_factory=dict)  # by name, once a call has shown it


@dataclass
class _Baseline:
    """A tensor as the last op left it."""

    tensor: "weakref.ref[torch.Tensor]"
    value: Value
    garbage: Measurement | None = None  # what it held when it was allocated


class ForeignCall:
    @classmethod
    def begin(cls, ledger: Ledger, name: str, tensors: list[torch.Tensor]) -> "ForeignCall | None":
        operator = ledger.operators.get(name) or ledger.operators.setdefault(name, Operator(name, ledger.strings))
        call = ledger.writer.begin(operator, (), {}) if all(type(each) in PLAIN_TYPES for each in tensors) else None
        return None if call is None else cls(ledger, call, tensors)

    def __init__(self, ledger: Ledger, call: Call, tensors: list[torch.Tensor]) -> None:
        self._ledger, self._values = ledger, ledger.values
        self._operator, self.site, self._module_id = call.operator, call.site, call.module_id
        self._inputs: dict[int, torch.Tensor] = {}  # what its kernels may have read, by id
        self._suspects: list[torch.Tensor] = []
        self._baselines: dict[int, _Baseline] = {}  # by storage
        self._originals: dict[int, Elements] = {}  # by storage
        self._room = 0 if ledger.spares_inputs.get(call.operator.name) else ledger.budget
        self._ops = self._bad_temporaries = 0
        self._has_overwritten = False
        self.add_inputs(tensors)

    def add_inputs(self, tensors: list[torch.Tensor]) -> None:
        to_copy: dict[Value, Elements] = {}  # to save with a nan that is born in place
        for tensor in filter(_is_followed, tensors):
            storage = self._values.storage_of(tensor)
            if storage.id not in self._baselines:
                value, elements = self._note(tensor).value, self._values.elements_of(tensor)
                if elements and size_of(tensor) <= self._room and not _is_unwritten(storage):
                    self._room -= size_of(tensor)
                    to_copy[value] = elements
            self._inputs[id(tensor)] = tensor
        for value, original in snapshots.copies_of(to_copy).items():
            if owner := value.storage():
                self._originals[owner.id] = original
        self._ledger.backlog.launch()

    def add_suspects(self, tensors: list[torch.Tensor]) -> None:
        self._suspects += tensors

    def before_op(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._ops += 1
        given = arguments_by_name(operator, args, kwargs)
        wanted = OperandFlag.READ | OperandFlag.WRITTEN if operator.is_custom else OperandFlag.READ
        read = tensors_in(
            [item for name, item in given.items() if operator.access(name, given) & wanted == OperandFlag.READ]
        )
        self.notice_writes(read, only_unwritten=self._ops > _MAX_CHECKED_OPS)

    def after_op(self, operator: Operator, results: list[torch.Tensor]) -> None:
        if operator.is_view or not (operator.allocates or self._ops <= _MAX_CHECKED_OPS):
            return
        for tensor in filter(_is_followed, results):
            baseline = self._note(tensor)
            if baseline.value.kinds and self._bad_temporaries < _MAX_BAD_TEMPORARIES:
                self._bad_temporaries += 1
                self._inputs[id(tensor)] = tensor
        self._ledger.backlog.launch()

    def finish(self, results: list[torch.Tensor]) -> None:
        self.notice_writes([*results, *self._suspects, *self._inputs.values()])
        spares = self._ledger.spares_inputs
        spares[self._operator.name] = spares.get(self._operator.name, True) and not self._has_overwritten

    def notice_writes(self, tensors: list[torch.Tensor], *, only_unwritten: bool = False) -> None:
        """Writes an op for those that have changed unseen."""
        self._ledger.backlog.settle()
        filled, mutated = list[torch.Tensor](), list[torch.Tensor]()
        followed = {self._values.storage_of(tensor): tensor for tensor in filter(_is_followed, tensors)}
        for storage, tensor in followed.items():
            if (baseline := self._baselines.get(storage.id)) is None or (only_unwritten and not _is_unwritten(storage)):
                continue
            whole = baseline.tensor()
            if _is_unwritten(storage):
                whole = tensor if whole is None else whole
                filled += [whole] if self._was_filled(baseline, stats.measure(whole)) else []
            elif (
                whole is not None
                and _is_current(baseline.value, storage)
                and not baseline.value.may_be(stats.measure(whole))
            ):
                mutated.append(whole)
        if filled or mutated:
            self._write(filled, mutated)

    def _note(self, tensor: torch.Tensor) -> _Baseline:
        storage = self._values.storage_of(tensor)
        is_unwritten = _is_unwritten(storage)
        value, garbage = self._values.read(tensor, not is_unwritten), stats.measure(tensor) if is_unwritten else None
        baseline = self._baselines[storage.id] = _Baseline(weakref.ref(tensor), value, garbage)
        return baseline

    def _was_filled(self, baseline: _Baseline, found: Measurement | None) -> bool:
        """A kernel may write what was there already, so only an unchanged inf or nan of no input's counts as left."""
        if found is None or baseline.garbage is None or not found.kinds:
            return True
        is_explained = any(self._values.read(each).kinds & found.kinds for each in self._readable())
        return is_explained or not found.agrees_with(baseline.garbage, ordered=True)

    def _readable(self) -> list[torch.Tensor]:
        return [each for each in self._inputs.values() if not _is_unwritten(self._values.storage_of(each))]

    def _write(self, filled: list[torch.Tensor], mutated: list[torch.Tensor]) -> None:
        storage_of, writer = self._values.storage_of, self._ledger.writer
        overwritten = [storage_of(tensor) for tensor in mutated]
        read = [tensor for tensor in self._readable() if storage_of(tensor) not in overwritten]
        if (call := writer.begin(self._operator, (), {"inputs": read, "mutated": mutated})) is None:
            return
        call.site, call.module_id = self.site, self._module_id
        originals = {len(read) + place: self._originals.pop(each.id, None) for place, each in enumerate(overwritten)}
        call.originals = {place: original for place, original in originals.items() if original is not None}
        self._has_overwritten |= any(id(tensor) in self._inputs for tensor in mutated)
        writer.finish(call, filled)
        self._ledger.backlog.settle()
        for tensor in (*filled, *mutated):
            if self._note(tensor).value.kinds:  # the next kernel may read it
                self._inputs[id(tensor)] = tensor


def _is_followed(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_nested) and memory_of(tensor) is not None


def _is_unwritten(storage: Storage) -> bool:
    return bool(storage.flags & ValueFlag.UNWRITTEN)


def _is_current(value: Value, storage: Storage) -> bool:
    """False once an op has written its storage again."""
    return storage.values.get((value.layout.string_id, value.offset)) is value
