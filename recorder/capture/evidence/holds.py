"""Holds the tensors of ops whose summaries have yet to arrive, within a budget, in case one turns out to be bad."""

import copy
from itertools import repeat
from typing import Any

import torch

from recorder import stats
from recorder.capture.evidence import snapshots
from recorder.capture.evidence.positions import substitute
from recorder.capture.evidence.witnesses import only_carries
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.storages import Storage, Value
from recorder.capture.ledger.values import Values
from recorder.internals.tensors import unwrapped
from recorder.stats import Measurement
from recorder.stats.elements import has_memory
from recorder.tracefile.schema import STEP_TABLES, OperandFlag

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
        if not self.is_checked:
            self.is_checked, self.found = True, stats.measure(self.tensor)
        return self.tensor if self.found and self.value.may_be(self.found) else None

    def overlaps(self, other: Value) -> bool:
        own = self.value
        start, other_start = own.offset * own.layout.itemsize, other.offset * other.layout.itemsize
        ends = start + own.layout.span * own.layout.itemsize, other_start + other.layout.span * other.layout.itemsize
        return start < ends[1] and other_start < ends[0]


class HeldCall(Call):
    __slots__ = ("held_inputs", "held_outputs", "operands_start")

    held_inputs: list[_Hold | None]
    held_outputs: list[_Hold | None]
    operands_start: int

    def operand(self, place: int) -> torch.Tensor | None:
        hold = self.held_inputs[place]
        return hold.intact() if hold else None

    def take_back_tensors(self, *, needs_all: bool) -> bool:
        """False if a bad result is lost: no evidence is better than that of other elements."""
        for value, hold in zip(self.outputs, self.held_outputs, strict=True):
            is_needed = value.kinds or (needs_all and hold)
            result = (hold.intact() if hold else None) if is_needed else torch.empty(0, device="meta")
            if result is None:
                return False
            self.results.append(result)
        if self.operator.moves:
            self.tensors = [self._operand_or_shape(place) for place in range(len(self.inputs))]
        return True

    def _operand_or_shape(self, place: int) -> Any:
        """`positions.route` needs the elements of indices, only the shape of the rest, and gives up at None."""
        if not self.inputs[place].layout.dtype.is_floating_point:
            return self.operand(place)
        hold = self.held_inputs[place]
        return hold.tensor if hold else self.results[0] if place in self.form.written else None


class Holds:
    """Call inside `Unobserved`."""

    def __init__(self, rows: Rows, values: Values, backlog: Backlog, budget: int) -> None:
        self._rows = rows
        self._values = values
        self._backlog = backlog
        self._budget = budget
        self._release()

    def _release(self) -> None:
        self._holds: dict[int, _Hold] = {}  # by value
        self._aliases: dict[Storage, list[_Hold]] = {}
        self._bytes = 0
        self._room: int | None = None

    def make_room(self) -> None:
        """Call between ops."""
        if self._room is not None and self._bytes > self._room:
            self._backlog.settle()

    def save_from(self, call: Call, *, keeps_operands: bool) -> dict[int, torch.Tensor] | None:
        """Copies what is held of the memory that the op is about to write, and the operands that it will destroy.

        None if its operands' summaries are known by now.
        """
        targets = [call.inputs[place] for place in call.form.written]
        if self._bytes + sum(snapshots.saved_size(hold.value.layout) for hold in self._within(targets)) > (
            self._room or 0
        ):
            self._backlog.settle()
        if not (self._holds or any(map(self._backlog.is_waiting, call.inputs))):
            return None
        places = destroyed_operands(call, self._room or self._budget) if keeps_operands else []
        holds = {place: self._hold(call.inputs[place], call.tensors[place]) for place in places}
        for hold in self._within(targets):
            self._aliases[hold.value.storage()].remove(hold)  # type: ignore[index]
            self._bytes += snapshots.saved_size(hold.value.layout)
            if has_memory(hold.tensor):  # FSDP frees a storage by resizing it, and an op may write it again later
                hold.tensor = snapshots.copy_of(hold.tensor, hold.value.layout)
        return {place: hold.tensor for place, hold in holds.items() if hold}

    def hold_call(self, call: Call) -> HeldCall:
        held = HeldCall()
        for name in Call.__slots__:
            setattr(held, name, getattr(call, name, None))
        held.held_inputs = [self._hold_input(call, place) for place in range(len(call.inputs))]
        held.held_outputs = [self._hold(*pair) for pair in zip(call.outputs, call.results, strict=True)]
        held.operands_start = len(self._rows.operands)
        held.tensors, held.results, held.originals, held.args, held.kwargs = [], [], None, (), {}
        if call.operator.moves:
            blanks = repeat(torch.empty(0, device="meta"))
            held.args = tuple(substitute(argument, blanks) for argument in call.args)
            held.kwargs = {key: substitute(argument, blanks) for key, argument in call.kwargs.items()}
        return held

    def verify_inputs(self, call: HeldCall) -> None:
        """An input that has changed since its summary did so before the op, if that explains the op's result."""
        for place, hold in enumerate(call.held_inputs):
            if hold and call.form.access[place] & _READ and hold.intact() is None and hold.found:
                self._try_as_found(call, place, hold, hold.found)

    def _try_as_found(self, call: HeldCall, place: int, hold: _Hold, found: Measurement) -> None:
        stale = call.inputs[place]
        supposed = call.inputs[place] = copy.copy(stale)
        supposed.measurement = found
        explains = any(value.kinds and only_carries(call, output) for output, value in enumerate(call.outputs))
        call.inputs[place] = stale
        if explains and found.kinds & ~stale.kinds:
            call.inputs[place] = value = self._values.as_found(stale, found)
            call.held_inputs[place] = _Hold(value, hold.tensor)
            row = call.operands_start + place * _OPERAND_SIZE
            flags = self._rows.operands[row + _OPERAND_SIZE - 1]
            self._rows.operands[row : row + _OPERAND_SIZE] = _pack_operand(value.index, flags)

    def _within(self, targets: list[Value]) -> list[_Hold]:
        candidates = ((hold, target) for target in targets for hold in self._aliases.get(target.storage(), ()))  # type: ignore[arg-type]
        return list(dict.fromkeys(hold for hold, target in candidates if hold.overlaps(target)))

    def _hold_input(self, call: Call, place: int) -> _Hold | None:
        value = call.inputs[place]
        if value.index in self._holds or not (call.form.written and call.is_overwritten(place)):
            return self._hold(value, call.tensors[place])
        if not (call.originals and place in call.originals):
            return None
        self._bytes += snapshots.saved_size(value.layout)
        return _Hold(value, call.originals[place])

    def _hold(self, value: Value, tensor: torch.Tensor) -> _Hold | None:
        storage = value.storage()
        if value.index in self._holds:
            return self._holds[value.index]
        if storage is None or not (value.layout.is_dense and value.measured):
            return None
        hold = self._holds[value.index] = _Hold(value, tensor)
        if self._room is None:
            free = torch.cuda.mem_get_info(hold.tensor.device)[0] if hold.tensor.is_cuda else 0
            self._room = max(self._budget, free // _SHARE_OF_FREE_MEMORY)
            self._backlog.when_measured(self._release)
        if storage not in self._aliases and not storage.trusted:  # parameters and their state stay alive anyway
            self._bytes += hold.tensor.untyped_storage().nbytes()
        self._aliases.setdefault(storage, []).append(hold)
        return hold


def destroyed_operands(call: Call, room: int) -> list[int]:
    """The places of the operands that an op reads and overwrites, as many as fit."""
    places = []
    for place in call.form.written:
        layout = call.inputs[place].layout
        if call.form.access[place] & _READ and layout.is_dense and (size := snapshots.saved_size(layout)) <= room:
            places.append(place)
            room -= size
    return places
