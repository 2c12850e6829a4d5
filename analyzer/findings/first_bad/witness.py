"""The numbers at the element where an op went bad."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analyzer.dataflow.regions import both, is_empty
from analyzer.findings.first_bad.flow import Carrier
from analyzer.findings.first_bad.masks import argument_name, is_located, positions, read_places
from analyzer.findings.first_bad.operands import witness_kinds, witnesses
from analyzer.findings.first_bad.scan import INF, LARGE, NAN
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Op, Value
from analyzer.reading.saved import saved_array
from analyzer.reading.step import Step
from recorder.rules.facts import Facts

_SCALAR_OPERANDS = ("self", "other", "exponent", "value", "scalar")


@dataclass(frozen=True)
class BadElement:
    """`numbers`, `slices` and `values` are keyed by argument name. An operand that was not recorded is absent."""

    step: Step
    op: Op
    kind: int
    output: int
    result: Value
    index: tuple[int, ...] | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    slices: dict[str, dict[str, float]] = field(default_factory=dict)  # a summary of the row that was reduced
    values: dict[str, Value] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return self.op.operator.family

    @property
    def facts(self) -> Facts:
        return self.op.operator.facts

    def number(self, *names: str) -> float | None:
        return next((self.numbers[name] for name in names if name in self.numbers), None)

    def numbers_for(self, names: str) -> list[float] | None:
        """Those of these arguments, be they operands or options, unless one was not recorded."""
        known = {**self.op.arguments, **self.numbers}
        found = [float(known[name]) for name in names.split() if isinstance(known.get(name), int | float)]
        return found if len(found) == len(names.split()) else None

    @property
    def operand_peaks(self) -> list[float]:
        """The magnitude of each floating-point operand: at this element if that is known, or else its largest."""
        whole = (value for name, value in self.values.items() if name not in self.numbers)
        peaks = [value.summary.peak for value in whole if value.summary and value.dtype in FLOAT_LIMITS]
        return [*map(abs, self.numbers.values()), *peaks]

    @property
    def float64_peak(self) -> float | None:
        """The largest magnitude of the result when the recorder ran the op again in float64, if it did."""
        notes = self.step.notes("float64", self.op.index)
        peak = notes[0].facts["peaks"][self.output] if notes else None
        return None if peak is None else float(peak)

    @property
    def operands_are_finite(self) -> bool:
        return not any(value.kinds for name, value in self.values.items() if name not in self.numbers) and all(
            map(math.isfinite, self.numbers.values())
        )


def bad_element_of(step: Step, carrier: Carrier) -> BadElement:
    op, output = carrier.op, carrier.output
    assert op is not None and output is not None
    names = {place: argument_name(op, place) or f"input {place}" for place in read_places(op, output)}
    values = {name: op.inputs[place] for place, name in names.items()}
    witness = None if carrier.kind == LARGE else _choose_witness(step, carrier, op, output)
    operands = witness["operands"] if witness else []
    numbers = {names[each["input"]]: float(each["number"]) for each in operands if each.get("number") is not None}
    slices = {
        names[each["input"]]: {k: float(v) for k, v in each["slice"].items()} for each in operands if "slice" in each
    }
    for name in _SCALAR_OPERANDS if "pointwise" in op.operator.traits else ():
        if isinstance(number := op.arguments.get(name), int | float):
            numbers[name] = float(number)
    index = tuple(witness["index"]) if witness else None
    ordered = {name: numbers[name] for name in op.arguments if name in numbers}
    return BadElement(step, op, carrier.kind, output, carrier.value, index, ordered, slices, values)


def _choose_witness(step: Step, carrier: Carrier, op: Op, output: int) -> dict[str, Any] | None:
    """Prefers an element that did the harm. Its operands are finite at an origin, and hold an inf anywhere else."""
    wanted = 0 if carrier.origin else INF
    seen = [each for each in witnesses(step, op, output, carrier.kind) if NAN not in witness_kinds(each).values()]
    seen.sort(key=lambda each: bool(witness_kinds(each)) != bool(wanted))
    harmful = both(carrier.born_at if carrier.origin else carrier.mask, positions(step, carrier.value, carrier.kind))
    if not seen or harmful is None or is_empty(harmful) or not is_located(step, carrier.value, carrier.kind):
        return seen[0] if seen else None
    if harmful[tuple(seen[0]["index"])]:
        return seen[0]
    index = tuple(int(at[0]) for at in np.nonzero(harmful))
    arrays = {place: saved_array(step, op.inputs[place]) for place in read_places(op, output)}
    if "pointwise" not in op.operator.traits or any(
        array is None or array.dtype.kind == "c" for array in arrays.values()
    ):
        return seen[0]
    at = {
        place: np.broadcast_to(array, carrier.value.shape)[index]
        for place, array in arrays.items()
        if array is not None
    }
    return {"index": index, "operands": [{"input": place, "number": float(number)} for place, number in at.items()]}
