"""Clears an op whose late summaries show what a kernel that passes no dispatcher wrote. Call inside `Unobserved`."""

import copy
import math
from dataclasses import dataclass

from recorder import stats
from recorder.capture.evidence.again import results_again
from recorder.capture.evidence.holds import HeldCall, Hold
from recorder.capture.evidence.witnesses import only_carries
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.storages import Value
from recorder.capture.ledger.values import Values
from recorder.stats import Measurement
from recorder.tracefile.schema import STEP_TABLES, OperandFlag

_READ = int(OperandFlag.READ)
_OPERAND_SIZE = STEP_TABLES["operands"].itemsize
_pack_operand = packer("operands")


@dataclass(eq=False)
class Alibis:
    _rows: Rows
    _values: Values

    def look_for(self, call: HeldCall) -> None:
        for place, hold in enumerate(call.held_inputs):
            if hold and call.form.access[place] & _READ and hold.intact() is None and hold.found:
                self._try_as_found(call, place, hold, hold.found)
        if not any(value.kinds for value in call.inputs) and all(map(math.isfinite, call.scalars)):
            self._try_again(call)

    def _try_as_found(self, call: HeldCall, place: int, hold: Hold, found: Measurement) -> None:
        """An input that has changed since its summary did so before the op, if that explains the op's result."""
        stale = call.inputs[place]
        supposed = call.inputs[place] = copy.copy(stale)
        supposed.measurement = found
        explains = any(value.kinds and only_carries(call, output) for output, value in enumerate(call.outputs))
        call.inputs[place] = stale
        if explains and found.kinds & ~stale.kinds:
            call.inputs[place] = value = self._values.as_found(stale, found)
            call.held_inputs[place] = Hold(value, hold.elements)
            self._replace_operand(call, place, value)

    def _try_again(self, call: HeldCall) -> None:
        """A result is summarised some ops later. If the op gives a finite one now, something wrote it in between."""
        for output, result in enumerate(results_again(call)):
            value = call.outputs[output]
            if value.kinds and (found := stats.measure(result)) and not found.kinds:
                call.outputs[output] = made = self._values.before_unseen_write(value, found)
                self._replace_operand(call, len(call.inputs) + output, made)

    def _replace_operand(self, call: HeldCall, place: int, value: Value) -> None:
        row = call.operands_start + place * _OPERAND_SIZE
        flags = self._rows.operands[row + _OPERAND_SIZE - 1]
        self._rows.operands[row : row + _OPERAND_SIZE] = _pack_operand(value.index, flags)
