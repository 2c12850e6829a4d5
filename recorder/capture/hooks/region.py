"""The rows of one call of a compiled region."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from recorder import stats
from recorder.capture.gate import Gate
from recorder.capture.hooks.reruns import Kept, Key, Refusal, Reruns
from recorder.capture.ledger.arguments import form_of, split, tensors_in
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Value
from recorder.capture.ledger.values import Values
from recorder.capture.trails.trails import Trail
from recorder.capture.writer import OpWriter, Output
from recorder.internals.operators import Operator
from recorder.tracefile.schema import Kind, OpFlag
from recorder.tracefile.strings import Strings


class Operators(NamedTuple):
    region: Operator
    input: Operator  # gives a re-run the copy of an input
    output: Operator  # gives a real output the past of the re-run's

    @classmethod
    def new(cls, strings: Strings) -> "Operators":
        return cls(*(Operator(f"compiled.{name}", strings) for name in cls._fields))


@dataclass(eq=False)
class Region:
    """It is one op, or several: a collective inside splits it, and a re-run takes over its non-finite outputs."""

    _gate: Gate
    _rows: Rows
    _values: Values
    _backlog: Backlog
    _writer: OpWriter
    _reruns: Reruns
    _operators: Operators
    _call: Call
    _mutated: dict[int, torch.Tensor]
    _kept: Kept
    _is_backward: bool

    def __post_init__(self) -> None:
        call = self._call
        self._read = call.inputs[: len(call.inputs) - len(self._mutated)]
        self._received: list[Value] = []
        self._storages = [value.storage() for value in call.inputs]  # for their trails; these hold no memory
        self._stand_in = torch.empty(0, device="meta")
        tracked = torch.empty(0, device="meta", requires_grad=True)
        call.tensors, call.kwargs = [tracked if t.requires_grad else self._stand_in for t in call.tensors], {}
        self._bad: dict[Key, Value] = {}  # the outputs that wait for a re-run
        self._script_inputs: list[Any] | None = None
        self._first_op = 0
        call.results, call.lanes = [], []

    def send(self, sent: list[torch.Tensor]) -> None:
        if made := [tensor for tensor in sent if not self._is_unchanged(tensor, self._read)]:
            outputs = [(self._values.written(tensor), True) for tensor in made]
            self._writer.write(self._part(mutates=False), outputs)

    def receive(self, tensor: torch.Tensor) -> None:
        self._received.append(self._values.read(tensor))
        self._backlog.launch()  # the next kernel may overwrite it

    def finish_raised(self) -> None:
        self._writer.write(self._part(mutates=True), list(self._declare(()).values()), OpFlag.RAISED)

    def finish(self, result: Any) -> None:
        self._gate.safely(self._write_or_prepare, result)
        if self._bad:
            try:
                twins = self._reruns.run(self._kept)
            except Refusal as refusal:
                self._gate.safely(self._write_unexplained, list(self._bad.values()), {"refusal": str(refusal)})
            else:
                self._gate.safely(self._link, twins)

    def _declare(self, result: Any) -> dict[Key, Output]:
        values, seen = self._values, set[int]()
        outputs = {(True, place): (values.written(tensor), True) for place, tensor in self._mutated.items()}
        for place, item in enumerate(result):
            for tensor in [tensor for tensor in tensors_in(item) if id(tensor) not in seen]:
                seen.add(id(tensor))
                is_view = self._is_unchanged(tensor, self._call.inputs)
                outputs[False, place] = values.read(tensor) if is_view else values.written(tensor), not is_view
        return outputs

    def _write_or_prepare(self, result: Any) -> None:
        outputs, graph, self._first_op = self._declare(result), self._kept.graph, self._rows.op_count
        self._backlog.settle()  # the inputs are held no longer than the call
        bad = {key: value for key, (value, is_made) in outputs.items() if is_made and value.kinds}
        masks = {key for key, value in bad.items() if (key, value.kinds) in graph.masks}
        symptom = *((key, value.kinds) for key, value in bad.items()), *(value.kinds for value in self._call.inputs)
        refusal = None
        if len(masks) < len(bad):
            refusal = self._reruns.check(self._kept) if graph.admits(symptom) else "it had gone bad that way before"
        if len(masks) < len(bad) and refusal is None:
            self._script_inputs = self._reruns.inputs_for_script(self._kept)
            for place in graph.overwritten & self._kept.values.keys():
                self._write_copy(
                    self._operators.input, self._kept.values[place], self._values.written(self._kept.inputs[place])
                )
            self._bad, masks = bad, set()
        own = [output for key, output in outputs.items() if key not in self._bad and key not in masks]
        self._writer.write(self._part(mutates=True), own)
        if refusal is not None:
            self._note({"refusal": refusal})
        if masks:
            self._write_masks([outputs[key] for key in sorted(masks)])

    def _write_masks(self, outputs: list[Output]) -> None:
        self._gate.expected_depth += 1
        try:
            self._writer.write(self._part(mutates=False), outputs)
        finally:
            self._gate.expected_depth -= 1

    def _link(self, twins: dict[Key, Any]) -> None:
        unexplained, differs = [], False
        for key, real in self._bad.items():
            found = stats.measure(twins[key]) if isinstance(twins.get(key), torch.Tensor) else None
            differs = differs or found is None or found.counts != real.counts
            if found is None or not found.kinds or real.kinds & ~found.kinds & Kind.NAN:
                unexplained.append(real)
                continue
            self._write_copy(self._operators.output, self._values.read(twins[key]), real)
            self._backlog.settle()
            if not real.kinds & Kind.NAN and _is_intended(real):
                self._kept.graph.masks.add((key, real.kinds))
        facts: dict[str, Any] = {"differs": differs}
        if unexplained and self._script_inputs is not None:
            with suppress(OSError):
                facts["script"] = self._reruns.write_script(self._kept.graph, self._script_inputs)
        self._write_unexplained(unexplained, facts)

    def _write_unexplained(self, values: list[Value], facts: dict[str, Any]) -> None:
        if values:
            self._writer.write(self._part(mutates=False), [(value, True) for value in values])
        self._note(facts)

    def _note(self, facts: dict[str, Any]) -> None:
        self._rows.add_note("rerun", self._first_op, {"stop": self._rows.op_count, **facts})

    def _write_copy(self, operator: Operator, source: Value, target: Value) -> None:
        call = copy.copy(self._call)
        call.operator, call.inputs, call.tensors, call.site = operator, [source], [self._stand_in], copy.copy(call.site)
        call.site.flags |= int(OpFlag.RERUN)
        call.form = form_of(operator, split(call.tensors, [], []), ("self",), self._rows.strings)
        self._writer.write(call, [(target, True)])

    def _is_unchanged(self, tensor: torch.Tensor, inputs: list[Value]) -> bool:
        """A forward graph returns the inputs that backward will need. A backward graph overwrites its own."""
        storage = self._values.storage_of(tensor)
        return not self._is_backward and any(value.storage() is storage for value in inputs)

    def _part(self, *, mutates: bool) -> Call:
        call, whole = copy.copy(self._call), self._call
        call.inputs = [*self._received, *whole.inputs]
        call.tensors = [*(self._stand_in for _ in self._received), *whole.tensors]
        count = len(call.tensors) - (len(self._mutated) if mutates else 0)
        key, keywords = split((call.tensors[:count], call.tensors[count:]), [], []), ("inputs", "mutated")
        call.form = form_of(call.operator, key, keywords, self._rows.strings)
        return call


def _is_intended(value: Value) -> bool:
    trail = storage.trail if (storage := value.storage()) else None
    return isinstance(trail, Trail) and all(standing.is_intended for _, standing in trail.strands)
