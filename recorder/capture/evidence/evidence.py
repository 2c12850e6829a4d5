"""The slow path, for ops whose result holds an inf or a nan: witnesses, positions and saved inputs, within budgets."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch

from recorder.capture.evidence import positions, snapshots
from recorder.capture.evidence.alibis import Alibis
from recorder.capture.evidence.bounds import Bounds
from recorder.capture.evidence.holds import HeldCall, Holds, destroyed_operands
from recorder.capture.evidence.wider import WiderRuns
from recorder.capture.evidence.witnesses import only_carries, witnesses
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Value
from recorder.capture.ledger.values import Values
from recorder.internals.private import Unobserved
from recorder.internals.tensors import can_be_touched, unwrapped
from recorder.options import Options
from recorder.stats import Elements
from recorder.tracefile.schema import Kind, OperandFlag

_BAD_STEPS_SAVED_PER_SITE = 4
_BUDGETS_PER_RUN = 4  # so that a ruined run does not save a budget's worth in every step
_READ = int(OperandFlag.READ)


class _Note(NamedTuple):
    kind: str
    op: int
    facts: dict[str, Any]
    data: bytes


class Evidence:
    """Most of it is held until the step ends, and dropped if the step was healthy: masks are born in every step."""

    def __init__(
        self, rows: Rows, values: Values, backlog: Backlog, options: Options, report_remark: Callable[[str], None]
    ) -> None:
        self._rows = rows
        self._values = values
        self._backlog = backlog
        self._holds = Holds(rows, values, backlog)
        self._alibis = Alibis(rows, values)
        self._bounds = Bounds()
        self._wider_runs = WiderRuns()
        self._options = options
        self._report_remark = report_remark
        self._budget = options.tensor_budget if options.keep_data else 0
        self.has_requests = bool(options.save_ops or options.save_modules)
        self._first_birth_bytes = self._budget // 2
        self._bad_step_bytes = self._budget * _BUDGETS_PER_RUN
        self._requested_bytes = self._budget
        self._born_at: set[tuple[int, int]] = set()
        self._bad_steps_saved: Counter[tuple[int, int]] = Counter()
        self.begin_step()

    def begin_step(self) -> None:
        """Drops what is held."""
        self._held: list[_Note] = []
        self._held_sites: set[tuple[int, int]] = set()
        self._held_values: set[int] = set()
        self._held_bytes = 0
        self._position_bytes = 0
        self._saved: set[int] = set()
        self._mapped: set[int] = set()
        self._bounds.clear()

    def release(self, *, inputs: bool) -> None:
        """Adds the positions that are held to the step's rows, and with `inputs` the saved inputs too."""
        held, self._held = self._held, []
        for note in held:
            is_saved_already = note.kind == "tensor" and note.facts["value"] in self._saved
            if (inputs or note.kind in ("map", "route")) and not is_saved_already:
                self._rows.add_note(*note)
        if inputs:
            self._bad_step_bytes -= self._held_bytes
            self._bad_steps_saved.update(self._held_sites)
        self._held_bytes, self._held_sites = 0, set()

    def copy_originals(self, call: Call) -> dict[int, Elements] | None:
        """Copies what an in-place op is about to destroy, unless the operands show that it can make nothing bad."""
        is_safe = self._bounds.rules_out_harm(call) and not self._is_requested(call)
        if is_safe and not self._backlog.is_pending:
            return None
        with Unobserved():
            return self._holds.save_from(call, [] if is_safe else destroyed_operands(call, self._options.tensor_budget))

    def examine(self, call: Call) -> None:
        """Call inside `Unobserved`, before the op's row is written."""
        is_requested = self.has_requests and self._is_requested(call)
        if (call.operator.is_view or call.operator.allocates) and not is_requested:
            return
        if any(map(self._backlog.is_waiting, (*call.outputs, *call.inputs))):
            may_be_bad = not (call.form.written and self._bounds.note_results(call)) or is_requested
            self._backlog.when_measured(partial(self._examine_held, self._holds.hold_call(call, may_be_bad=may_be_bad)))
        else:
            self._examine(call)

    def save_arguments(self, tensors: Iterable[torch.Tensor]) -> None:
        """Those of a watched step, as many as the budget allows. Call inside `Unobserved`."""
        room = self._budget
        for tensor in tensors:
            value = self._values.read(tensor)
            is_plain = value.layout.is_dense and not tensor.is_quantized and can_be_touched(unwrapped(tensor))
            if is_plain and (size := snapshots.saved_size(value.layout)) <= room:
                room -= size
                self._rows.add_note(*_tensor_note(0, value, tensor))

    def _examine_held(self, call: HeldCall) -> None:
        """Looking at a device's tensors waits for it, so the masks of a healthy step are passed over."""
        is_requested = self.has_requests and self._is_requested(call)
        scratch = call.operator.facts.scratch
        bad = [
            output
            for output, value in enumerate(call.outputs)
            if value.kinds and (output not in scratch or value.kinds & Kind.NAN)
        ]
        if not (is_requested or (bad and not self._is_routine(call, bad))):
            return
        if not all(only_carries(call, output) for output in bad):
            self._alibis.look_for(call)
        if call.take_back_tensors(needs_all=is_requested):
            self._examine(call)

    def _is_routine(self, call: Call, bad: list[int]) -> bool:
        if any(map(positions.is_worth_mapping, (*call.inputs, *call.outputs))):
            return False
        if _is_fill(call) and _site_of(call) in self._born_at:
            return all(call.outputs[output].kinds == Kind.NEG_INF for output in bad)
        carries = all(only_carries(call, output) and not _reduces_inf(call, output) for output in bad)
        return carries and not (call.operator.moves and positions.is_worth_routing(call))

    def _examine(self, call: Call) -> None:
        bad = [output for output, value in enumerate(call.outputs) if value.kinds and not call.operator.is_view]
        if not isinstance(call, HeldCall) and any(not only_carries(call, output) for output in bad):
            self._verify_inputs(call)
        born = [output for output in bad if not only_carries(call, output)]
        for output in born:
            for facts in witnesses(call, output):
                self._rows.add_note("witness", call.index, facts if self._options.keep_data else _classes_only(facts))
        if born and (wider := self._wider_runs.facts_about(call, born, _site_of(call))):
            self._rows.add_note("float64", call.index, wider)
        if born or any(_reduces_inf(call, output) for output in bad):
            self._save_birth(call)
        if bad and self._position_bytes <= self._options.tensor_budget // 8:
            self._hold_positions(call)
        if self._is_requested(call):
            self._save_requested(call)

    def _verify_inputs(self, call: Call) -> None:
        """Before an op is blamed, makes sure that nothing wrote its inputs unseen."""
        written = {call.inputs[place].storage() for place in call.form.written}
        for place, value in enumerate(call.inputs):
            if call.form.access[place] & _READ and value.storage() not in written:
                call.inputs[place] = self._values.verified(call.tensors[place])

    def _hold_positions(self, call: Call) -> None:
        operands = [(value, call.operand(place)) for place, value in enumerate(call.inputs) if value.kinds]
        for value, tensor in (*operands, *zip(call.outputs, call.results, strict=True)):
            if tensor is not None and value.index not in self._mapped and positions.is_worth_mapping(value):
                self._mapped.add(value.index)
                self._hold_position(_Note("map", call.index, {"value": value.index}, positions.position_map(tensor)))
        if call.operator.moves and operands and (moves := positions.route(call)) is not None:
            self._hold_position(_Note("route", call.index, {}, moves))

    def _hold_position(self, note: _Note) -> None:
        self._held.append(note)
        self._position_bytes += len(note.data) + 200

    def _save_birth(self, call: Call) -> None:
        site = _site_of(call)
        operands = _operands(call)
        size = sum(snapshots.saved_size(value.layout) for value, _ in operands)
        is_first = site not in self._born_at
        self._born_at.add(site)
        if not self._budget:
            return
        if is_first and size <= self._first_birth_bytes:
            self._first_birth_bytes -= size
            self._write(call, operands)
            return
        room = min(self._budget, self._bad_step_bytes) - self._held_bytes
        if not _is_fill(call) and size <= room and self._bad_steps_saved[site] < _BAD_STEPS_SAVED_PER_SITE:
            self._held += _notes(call, operands, self._held_values)
            self._held_sites.add(site)
            self._held_bytes += size + 200

    def _is_requested(self, call: Call) -> bool:
        if not self.has_requests:
            return False
        operator, module = call.operator, self._rows.strings.text_of(call.module_id)
        names = (operator.name, operator.name.rpartition(".")[0], operator.name.split(".")[1])
        if any(fnmatchcase(name, pattern) for pattern in self._options.save_ops for name in names):
            return True
        patterns = self._options.save_modules if module else ()
        return any(fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*") for pattern in patterns)

    def _save_requested(self, call: Call) -> None:
        results = [pair for pair in zip(call.outputs, call.results, strict=True) if _can_be_saved(pair[0])]
        tensors = [pair for pair in (*_operands(call), *results) if pair[0].index not in self._saved]
        size = sum(snapshots.saved_size(value.layout) for value, _ in tensors)
        if size > self._requested_bytes:
            self._report_remark("`tensor_budget` ran out, so not every tensor that was asked for is saved")
            return
        self._requested_bytes -= size
        self._write(call, tensors)

    def _write(self, call: Call, tensors: list[tuple[Value, torch.Tensor]]) -> None:
        for note in _notes(call, tensors, self._saved):
            self._rows.add_note(*note)


def _site_of(call: Call) -> tuple[int, int]:
    return call.site.stack_id, call.operator.string_id


def _is_fill(call: Call) -> bool:
    return call.operator.moves or call.operator.key == "aten.fill"


def _can_be_saved(value: Value) -> bool:
    return value.layout.is_dense and value.measurement is not None


def _operands(call: Call) -> list[tuple[Value, torch.Tensor]]:
    operands = ((value, call.operand(place)) for place, value in enumerate(call.inputs) if _can_be_saved(value))
    return [(value, tensor) for value, tensor in operands if tensor is not None]


def _notes(call: Call, tensors: list[tuple[Value, torch.Tensor]], done: set[int]) -> list[_Note]:
    notes = [] if call.generator_state is None else [_Note("generator", call.index, {}, call.generator_state)]
    for value, tensor in tensors:
        if value.index not in done:
            done.add(value.index)
            notes.append(_tensor_note(call.index, value, tensor))
    return notes


def _tensor_note(op: int, value: Value, tensor: torch.Tensor) -> _Note:
    form, data = snapshots.saved_form(tensor, value.layout)
    return _Note("tensor", op, {"value": value.index, "form": form}, data)


def _reduces_inf(call: Call, output: int) -> bool:
    """An intended inf is blamed on the op that sums it into the loss, so that op must be replayable too."""
    value = call.outputs[output]
    shrinks = any(operand.kinds and operand.layout.numel > value.layout.numel for operand in call.inputs)
    return shrinks and not value.kinds & Kind.NAN and not call.operator.moves


def _classes_only(witness: dict[str, Any]) -> dict[str, Any]:
    """A witness without the user's numbers: only zeros, infs and nans stay."""
    operands = [
        {"input": operand["input"], "number": None}
        if "number" in operand and math.isfinite(number := float(operand["number"])) and number
        else operand
        for operand in witness["operands"]
    ]
    return {**witness, "operands": operands}
