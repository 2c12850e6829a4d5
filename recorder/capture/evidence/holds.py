"""Holds the tensors of ops whose summaries have yet to arrive, in case one turns out to be bad."""

from typing import Any

import torch

from recorder import stats
from recorder.capture.evidence import snapshots
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Value
from recorder.capture.ledger.values import Values
from recorder.stats import Elements, Measurement
from recorder.tracefile.schema import OperandFlag

_READ = int(OperandFlag.READ)


class Hold:
    """A value's elements: where they are, or a copy once an op overwrites them."""

    __slots__ = ("elements", "found", "is_checked", "is_worth_copying", "value")

    def __init__(self, value: Value, elements: Elements | None) -> None:
        self.value, self.elements = value, elements
        self.is_worth_copying = self.is_checked = False
        self.found: Measurement | None = None

    def tensor(self) -> torch.Tensor | None:
        return self.elements.tensor() if self.elements else None

    def intact(self) -> torch.Tensor | None:
        """The tensor, unless something has written or freed it unseen. It waits for the device."""
        tensor = self.tensor()
        if tensor is not None and not self.is_checked:
            self.is_checked, self.found = True, stats.measure(tensor)
        return tensor if self.found and self.value.may_be(self.found) else None


class HeldCall(Call):
    __slots__ = ("held_inputs", "held_outputs", "operands_start")

    held_inputs: list[Hold | None]
    held_outputs: list[Hold | None]
    operands_start: int

    def operand(self, place: int) -> torch.Tensor | None:
        hold = self.held_inputs[place]
        return hold.intact() if hold else None

    def take_back_tensors(self, *, needs_all: bool) -> bool:
        """False if a bad result is lost: no evidence is better than that of other elements."""
        self.results = []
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
        tensor = hold.tensor() if (hold := self.held_inputs[place]) else None
        return self.results[0] if tensor is None and place in self.form.written else tensor


class Holds:
    """Call inside `Unobserved`. They last as long as the backlog's batches, which count their memory."""

    def __init__(self, rows: Rows, values: Values, backlog: Backlog) -> None:
        self._rows = rows
        self._values = values
        self._backlog = backlog

    def save_from(self, call: Call, places: list[int]) -> dict[int, Elements]:
        """Copies what is held of the memory that the op is about to write, and its operands at these places."""
        targets = {place: self._values.elements_of(call.tensors[place]) for place in call.form.written}
        written = [(each.memory, call.inputs[place]) for place, each in targets.items() if each]
        self._backlog.before_write(memory for memory, _ in written)
        doomed = self._take_holds_within(written)
        if sum(snapshots.saved_size(value.layout) for value in doomed) > self._backlog.room:
            self._backlog.settle()
            doomed = {}
        sources = {value: holds[0].elements for value, holds in doomed.items()}
        sources |= {call.inputs[place]: targets[place] for place in places}
        copies = snapshots.copies_of({value: each for value, each in sources.items() if each})
        for value, holds in doomed.items():
            for hold in holds:
                hold.elements = copies.get(value)
        for each in copies.values() if self._backlog.is_pending else ():
            self._backlog.open.keep(each.memory)
        return {place: copies[call.inputs[place]] for place in places if call.inputs[place] in copies}

    def hold_call(self, call: Call, *, may_be_bad: bool) -> HeldCall:
        held = HeldCall()
        held.operator, held.form, held.site, held.module_id = call.operator, call.form, call.site, call.module_id
        held.scalars, held.generator_state, held.index = call.scalars, call.generator_state, call.index
        held.inputs, held.outputs, held.lanes, held.originals = call.inputs, call.outputs, call.lanes, None
        held.operands_start = len(self._rows.operands)
        hold, overwritten = self._hold, call.overwritten_places() if call.form.written else ()
        held.held_inputs = [
            None if place in overwritten else hold(value, call.tensors[place], may_be_bad)
            for place, value in enumerate(call.inputs)
        ]
        for place, original in call.originals.items() if call.originals else ():
            held.held_inputs[place] = Hold(call.inputs[place], original)
        pairs = zip(call.outputs, call.results, strict=True)
        held.held_outputs = [hold(value, tensor, True) if may_be_bad else None for value, tensor in pairs]
        return held

    def _take_holds_within(self, written: list[tuple[torch.UntypedStorage, Value]]) -> dict[Value, list[Hold]]:
        """Those that are worth a copy. The others lose their elements."""
        doomed: dict[Value, list[Hold]] = {}
        for batch in self._backlog.batches:
            for memory, target in written if batch.holds else ():
                holds = batch.holds.get(id(memory), {})
                for hold in [holds.pop(value) for value in list(holds) if value.overlaps(target)]:
                    if hold.is_worth_copying:
                        doomed.setdefault(hold.value, []).append(hold)
                    else:
                        hold.elements = None
        return doomed

    def _hold(self, value: Value, tensor: torch.Tensor, is_worth_copying: bool) -> Hold | None:
        if not value.measured or (elements := self._values.elements_of(tensor)) is None:
            return None
        batch = self._backlog.open
        if (holds := batch.holds.get(id(elements.memory))) is None:
            holds = batch.holds[id(elements.memory)] = {}
            batch.keep(elements.memory)
        hold: Hold | None = holds.get(value)
        if hold is None:
            hold = holds[value] = Hold(value, elements)
        hold.is_worth_copying |= is_worth_copying
        return hold


def destroyed_operands(call: Call, room: int) -> list[int]:
    """The places of the operands that an op reads and overwrites, as many as fit."""
    places = []
    for place in call.form.written:
        value = call.inputs[place]
        is_wanted = call.form.access[place] & _READ and value.layout.is_dense and value.measured
        if is_wanted and (size := snapshots.saved_size(value.layout)) <= room:
            places.append(place)
            room -= size
    return places
