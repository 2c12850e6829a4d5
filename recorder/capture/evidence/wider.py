"""Runs a birth again in float64, which tells an overflow from a pole. Call inside `Unobserved`."""

import math
from collections import Counter
from typing import Any

import torch

from recorder.capture.evidence.again import results_again
from recorder.capture.ledger.calls import Call
from recorder.tracefile.schema import Kind
from recorder.tracefile.strings import json_number

_MAX_ELEMENTS = 1 << 19  # of its operands and results together
_RUNS_PER_SITE = 4
_RUNS = 64
_WIDEST = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}


class WiderRuns:
    def __init__(self) -> None:
        self._runs: Counter[object] = Counter()

    def facts_about(self, call: Call, born: list[int], site: object) -> dict[str, Any] | None:
        """Those of a `float64` note."""
        has_room = self._runs[site] < _RUNS_PER_SITE and self._runs.total() < _RUNS
        if not (has_room and any(_is_puzzling(call, output) for output in born) and _can_be_widened(call)):
            return None
        self._runs[site] += 1
        results = results_again(call, _WIDEST)
        return {"peaks": [_peak(each) if at in born else None for at, each in enumerate(results)]} if results else None


def _is_puzzling(call: Call, output: int) -> bool:
    """Whether the op table may fail to explain it. The ops that make masks in every step are not."""
    facts, value = call.operator.facts, call.outputs[output]
    if facts.moves or facts.copies or facts.divides or facts.logarithm or facts.is_power or output in facts.scratch:
        return False
    return value.layout.dtype in _WIDEST and bool(value.kinds & Kind.NAN or not facts.no_pole)


def _can_be_widened(call: Call) -> bool:
    values = (*call.inputs, *call.outputs)
    facts = call.operator.facts
    is_arithmetic = (facts.replayable or call.operator.is_pointwise) and not facts.looks_up
    is_small = all(each.layout.is_dense for each in values) and sum(e.layout.numel for e in values) <= _MAX_ELEMENTS
    if not (is_arithmetic and is_small and call.inputs and all(map(math.isfinite, call.scalars))):
        return False
    # A subclass could compute anything, and a sharded one would wait for the other ranks.
    operands = [tensor for place in range(len(call.inputs)) if (tensor := call.operand(place)) is not None]
    is_plain = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in operands)
    return is_plain and not any(value.kinds for value in call.inputs)


def _peak(result: torch.Tensor) -> float | str:
    parts = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
    return json_number(float(parts.abs().max()))
