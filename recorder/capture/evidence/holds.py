"""Evidence for ops whose summaries arrive later: their tensors are held until then, within a budget."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import torch

from recorder import stats
from recorder.capture.evidence import snapshots
from recorder.capture.evidence.evidence import Evidence
from recorder.capture.evidence.positions import _substitute
from recorder.capture.evidence.witnesses import only_carries
from recorder.capture.ledger.backlog import BatchedValues
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.values import Storage, Value, _agree
from recorder.internals.operators import Growth
from recorder.internals.private import Unobserved
from recorder.internals.tensors import unwrapped
from recorder.options import Options
from recorder.stats import Measurement
from recorder.stats.elements import has_memory
from recorder.tracefile.schema import STEP_TABLES, OperandFlag, ValueFlag

_READ = int(OperandFlag.READ)
_OPERAND_SIZE = STEP_TABLES["operands"].itemsize
_SHARE_OF_FREE_MEMORY = 8  # an eighth
_pack_operand = packer("operands")


class _Hold:
    """A value's elements: an alias, which autograd does not count as a user, or a copy once an op overwrites them."""

    __slots__ = ("found", "is_checked", "tensor", "value")

    def __init__(self, value: Value, tensor: torch.Tensor) -> None:
        self.value = value
        self.tensor = unwrapped(tensor).data
        self.is_checked = False
        self.found: Measurement | None = None

    def intact(self) -> torch.Tensor | None:
        """The tensor, unless something has written or freed it unseen."""
        value = self.value
        if not self.is_checked:
            self.is_checked, self.found = True, stats.measure(self.tensor)
        is_same = self.found and _agree(self.found, value.measurement, ordered=not value.flags & ValueFlag.REORDERED)
        return self.tensor if is_same else None

    def overlaps(self, other: Value) -> bool:
        own = self.value
        start, other_start = own.offset * own.layout.itemsize, other.offset * other.layout.itemsize
        ends = start + own.layout.span * own.layout.itemsize, other_start + other.layout.span * other.layout.itemsize
        return start < ends[1] and other_start < ends[0]


class _HeldCall(Call):
    __slots__ = ("held_inputs", "held_outputs", "operands_start")

    held_inputs: list[_Hold | None]
    held_outputs: list[_Hold | None]
    operands_start: int

    def operand(self, place: int) -> torch.Tensor | None:
        hold = self.held_inputs[place]
        return hold.intact() if hold else None


class BatchedEvidence(Evidence):
    _values: BatchedValues

    def __init__(
        self, rows: Rows, values: BatchedValues, options: Options, report_remark: Callable[[str], None]
    ) -> None:
        super().__init__(rows, values, options, report_remark)
        self.has_requests = True  # any op may turn out to be bad, so each is shown to `examine`
        self._placeholder = torch.empty(0, device="meta")
        self._release()

    def _release(self) -> None:
        self._holds: dict[int, _Hold] = {}  # by value
        self._aliases: dict[Storage, list[_Hold]] = {}
        self._holding_bytes = 0
        self._room: int | None = None

    def make_room(self) -> None:
        """Call between ops."""
        if self._room is not None and self._holding_bytes > self._room:
            self._values.settle()

    def copy_originals(self, call: Call) -> dict[int, torch.Tensor] | None:
        """Copies what is held of the memory that the op is about to write, and the operands that it will destroy."""
        with Unobserved():
            targets = [call.inputs[place] for place in call.form.written]
            if self._holding_bytes + _size(self._threatened(targets)) > (self._room or 0):
                self._values.settle()
            if not any(map(self._values.is_waiting, call.inputs)) and not self._holds:
                return super().copy_originals(call)
            places = self._worth_keeping(call)
            holds = {place: self._hold(call.inputs[place], call.tensors[place]) for place in places}
            for hold in self._threatened(targets):
                self._aliases[hold.value.storage()].remove(hold)  # type: ignore[index]
                self._holding_bytes += snapshots.saved_size(hold.value.layout)
                hold.tensor = _copy(hold)
            return {place: hold.tensor for place, hold in holds.items() if hold}

    def _worth_keeping(self, call: Call) -> list[int]:
        if call.operator.growth is Growth.NEVER and not self._is_requested(call):
            return []
        places, room = [], self._room or self._options.tensor_budget
        for place in call.form.written:
            size = snapshots.saved_size(call.inputs[place].layout)
            if call.form.access[place] & _READ and size <= room:
                places.append(place)
                room -= size
        return places

    def _threatened(self, targets: list[Value]) -> list[_Hold]:
        candidates = ((hold, target) for target in targets for hold in self._aliases.get(target.storage(), ()))  # type: ignore[arg-type]
        return list(dict.fromkeys(hold for hold, target in candidates if hold.overlaps(target)))

    def _hold(self, value: Value, tensor: torch.Tensor) -> _Hold | None:
        storage = value.storage()
        if value.index in self._holds:
            return self._holds[value.index]
        if storage is None or not (value.layout.is_dense and value.measured):
            return None
        hold = self._holds[value.index] = _Hold(value, tensor)
        if self._room is None:
            self._room = self._room_on(hold.tensor.device)
        if storage not in self._aliases and not storage.trusted:  # parameters and their state stay alive anyway
            self._holding_bytes += hold.tensor.untyped_storage().nbytes()
        self._aliases.setdefault(storage, []).append(hold)
        if len(self._holds) == 1:
            self._values.after_settling(self._release)
        return hold

    def _room_on(self, device: torch.device) -> int:
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        return max(self._options.tensor_budget, free // _SHARE_OF_FREE_MEMORY)

    def examine(self, call: Call) -> None:
        if (call.operator.is_view or call.operator.allocates) and not self._is_requested(call):
            return
        if not any(map(self._values.is_waiting, (*call.outputs, *call.inputs))):
            super().examine(call)
            return
        held = _HeldCall()
        for name in Call.__slots__:
            setattr(held, name, getattr(call, name, None))
        held.held_inputs = [self._hold_input(call, place) for place in range(len(call.inputs))]
        held.held_outputs = [self._hold(*pair) for pair in zip(call.outputs, call.results, strict=True)]
        held.operands_start = len(self._rows.operands)
        held.tensors, held.results, held.originals = [], [], None
        held.args, held.kwargs = self._without_tensors(call) if call.operator.moves else ((), {})
        self._values.after_settling(partial(self._examine_held, held))

    def _hold_input(self, call: Call, place: int) -> _Hold | None:
        value = call.inputs[place]
        if value.index in self._holds or not (call.form.written and call.is_overwritten(place)):
            return self._hold(value, call.tensors[place])
        if not (call.originals and place in call.originals):
            return None
        self._holding_bytes += snapshots.saved_size(value.layout)
        return _Hold(value, call.originals[place])

    def _without_tensors(self, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        blanks = repeat(self._placeholder)
        args = tuple(_substitute(argument, blanks) for argument in call.args)
        return args, {key: _substitute(argument, blanks) for key, argument in call.kwargs.items()}

    def _examine_held(self, call: _HeldCall) -> None:
        is_requested = self._is_requested(call)
        if not (is_requested or any(value.kinds for value in call.outputs)):
            return
        for value, hold in zip(call.outputs, call.held_outputs, strict=True):
            result = self._placeholder
            if hold and (is_requested or value.kinds):
                if hold.intact() is None:
                    return  # no evidence is better than that of other elements
                result = hold.tensor
            elif value.kinds:
                return
            call.results.append(result)
        if call.operator.moves:
            call.tensors = [_operand_or_shape(call, place) for place in range(len(call.inputs))]
        super().examine(call)

    def _verify_inputs(self, call: Call) -> None:
        """An input that has changed since its summary did so before the op, if that explains the op's result."""
        if not isinstance(call, _HeldCall):
            super()._verify_inputs(call)
            return
        for place, hold in enumerate(call.held_inputs):
            if hold and call.form.access[place] & _READ and hold.intact() is None and hold.found:
                self._try_as_found(call, place, hold, hold.found)

    def _try_as_found(self, call: _HeldCall, place: int, hold: _Hold, found: Measurement) -> None:
        stale = call.inputs[place]
        supposed = call.inputs[place] = copy.copy(stale)
        supposed.measurement = found
        explains = any(value.kinds and only_carries(call, output) for output, value in enumerate(call.outputs))
        call.inputs[place] = stale
        if explains and found[1] & ~stale.kinds:
            call.inputs[place] = value = self._values.as_found(stale, found)
            call.held_inputs[place] = _Hold(value, hold.tensor)
            row = call.operands_start + place * _OPERAND_SIZE
            flags = self._rows.operands[row + _OPERAND_SIZE - 1]
            self._rows.operands[row : row + _OPERAND_SIZE] = _pack_operand(value.index, flags)


def _size(holds: list[_Hold]) -> int:
    return sum(snapshots.saved_size(hold.value.layout) for hold in holds)


def _copy(hold: _Hold) -> torch.Tensor:
    """FSDP frees a storage by resizing it, and an op may write it again later."""
    return snapshots.copy_of(hold.tensor, hold.value.layout) if has_memory(hold.tensor) else hold.tensor


def _operand_or_shape(call: _HeldCall, place: int) -> Any:
    """For `positions.route`, which needs the elements of indices, only the shape of the rest, and gives up at None."""
    hold = call.held_inputs[place]
    if not call.inputs[place].layout.dtype.is_floating_point:
        return call.operand(place)
    return hold.tensor if hold else call.results[0] if place in call.form.written else None
