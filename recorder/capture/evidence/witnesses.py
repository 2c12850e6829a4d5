"""Finds elements that show how an op made an inf or a nan. Call inside `Unobserved`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from recorder import stats
from recorder.capture.ledger.calls import Call
from recorder.internals.tensors import unwrapped
from recorder.tracefile.strings import json_number

KIND_TESTS = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}  # in the order of the `Kind` bits
_COUNT_FIELDS = ("nan", "pos_inf", "neg_inf")
_MAX_PATTERNS = 12
_COMPARABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def numbers_of(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in a dtype that every comparison takes."""
    plain: torch.Tensor = unwrapped(tensor)
    return plain if plain.dtype in _COMPARABLE else plain.float()


def only_carries(call: Call, output: int) -> bool:
    """Whether the counts alone show that every inf and nan of the output was one before."""
    value, operator = call.outputs[output], call.operator
    operands = [call.inputs[place] for place in call.read_positions(output)]
    kinds_read = 0
    for operand in operands:
        kinds_read |= operand.kinds
    if operator.moves or not operator.is_pointwise:
        return not value.kinds & ~kinds_read
    made = value.counts
    for operand in operands:
        if operand.kinds:
            repeats = value.layout.numel // max(operand.layout.numel, 1)
            had = tuple(count * repeats for count in operand.counts)
            keeps = operator.facts.keeps_non_finite or (operator.key == "aten.div" and operand is operands[0])
            if had[0] == made[0] and (had[0] == sum(made) or (keeps and sum(had) == sum(made))):
                return True
    return False


def witnesses(call: Call, output: int) -> Iterator[dict[str, Any]]:
    """For a pointwise op, an element for each mix of finite and non-finite operands; otherwise one for each kind."""
    if not call.outputs[output].layout.is_plain:
        return
    result = numbers_of(call.results[output])
    places = [place for place in call.read_positions(output) if call.inputs[place].layout.is_plain]
    operands = {place: numbers_of(tensor) for place in places if (tensor := call.operand(place)) is not None}
    pointwise = call.operator.is_pointwise and all(_broadcasts(tensor, result) for tensor in operands.values())
    if pointwise:
        operands = {place: tensor.expand(result.shape) for place, tensor in operands.items()}
    mixed = [operands[place] for place in operands if call.inputs[place].kinds] if pointwise else []
    for (kind, test), total in zip(KIND_TESTS.items(), call.outputs[output].counts, strict=True):
        for position, count in _examples(test(result), total, mixed) if total else ():
            index = tuple(map(int, np.unravel_index(position, tuple(result.shape))))
            seen: list[dict[str, Any]]
            if pointwise:
                seen = [{"input": place, "number": _number_at(tensor, index)} for place, tensor in operands.items()]
            else:
                seen = [{"input": place, "slice": facts} for place, facts in _slices(call, operands, result, index)]
            yield {"output": output, "kind": kind, "index": index, "count": count, "result": kind, "operands": seen}


def _broadcasts(tensor: torch.Tensor, result: torch.Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(result.shape), strict=False)
    return tensor.dim() <= result.dim() and all(size in (1, full) for size, full in pairs)


def _number_at(tensor: torch.Tensor, index: tuple[int, ...]) -> float | str:
    return json_number(float(tensor[index].item()))


def _examples(is_bad: torch.Tensor, total: int, operands: list[torch.Tensor]) -> list[tuple[int, int]]:
    """The first position and the count of each pattern of operand classes, the all-finite pattern first."""
    if not operands:
        return [(int(is_bad.reshape(-1).view(torch.uint8).argmax()), total)]
    patterns = torch.zeros(is_bad.shape, dtype=torch.uint8, device=is_bad.device)
    for tensor in operands[:4]:  # two bits each
        patterns *= 4
        for code, test in enumerate(KIND_TESTS.values(), 1):
            patterns.add_(test(tensor).to(patterns.device), alpha=code)
    counts = torch.bincount(patterns[is_bad].cpu()).tolist()
    present = [(pattern, count) for pattern, count in enumerate(counts) if count][:_MAX_PATTERNS]
    return [_examples(is_bad & (patterns == pattern), count, [])[0] for pattern, count in present]


def _slices(
    call: Call, operands: dict[int, torch.Tensor], result: torch.Tensor, index: tuple[int, ...]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """A summary of the row or column of each operand that went into one element."""
    for place, tensor in operands.items():
        selection = _selection(call, call.form.names[place], tensor, result, index)
        if selection is not None and (measurement := stats.measure(part := tensor[selection])):
            summary = measurement.summary
            facts = {field: json_number(summary[field].item()) for field in (*_COUNT_FIELDS, "zero", "min", "max")}
            yield place, {"numel": part.numel(), **facts}


def _selection(
    call: Call, name: str, tensor: torch.Tensor, result: torch.Tensor, index: tuple[int, ...]
) -> tuple[int | slice, ...] | None:
    everything, facts = slice(None), call.operator.facts
    if facts.matmul:
        if name in ("mat1", "batch1") or (name == "self" and not facts.has_addend):
            return (*index[:-1], everything)
        return None if name == "self" else (*index[:-2], everything, index[-1])
    dims = call.form.arguments.get("dim")
    if call.operator.moves or dims is None or not tensor.dim():
        return None
    reduced = {dim % tensor.dim() for dim in (dims if isinstance(dims, list) else [dims])} or set(range(tensor.dim()))
    kept = [dim for dim in range(tensor.dim()) if dim not in reduced]
    at = [index[dim] for dim in kept] if result.dim() == tensor.dim() else list(index)
    if len(at) != len(kept) or any(position >= tensor.shape[dim] for position, dim in zip(at, kept, strict=True)):
        return None
    return tuple(at[kept.index(dim)] if dim in kept else everything for dim in range(tensor.dim()))
