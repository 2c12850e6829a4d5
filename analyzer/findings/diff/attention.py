"""A fused attention shows none of its inner values, but its arguments say what scale and mask the other run needs."""

import math
from collections.abc import Sequence

from analyzer.reading.model import Op
from recorder.rules.masks import SMALLEST_MASK

_SCALE_TOLERANCE = 1e-4


def misfit(fused: Op, written_out: Sequence[Op]) -> tuple[Op, str] | None:
    """The op of the written-out form that contradicts the fused op's arguments, and how."""
    softmax = next((op for op in written_out if op.operator.facts.softmax), None)
    if not (fused.operator.facts.attends and "is_causal" in fused.arguments and softmax) or fused.phase != "forward":
        return None
    before = [op for op in written_out if op.index < softmax.index and op.outputs]
    if sum(op.operator.facts.matmul for op in before) != 1 or len(fused.inputs[0].shape) < 2:
        return None
    return _other_scale(fused, before) or _other_mask(fused, before, softmax)


def _other_scale(fused: Op, ops: list[Op]) -> tuple[Op, str] | None:
    wanted = fused.arguments.get("scale") or fused.inputs[0].shape[-1] ** -0.5
    scaling = [op for op in ops if op.operator.facts.mask == "scales" and not _holds_mask(op)]
    factors = [op.arguments.get("other") for op in scaling]
    if not scaling or not all(isinstance(factor, int | float) and factor for factor in factors):
        return None
    found = math.prod(op.arguments["other"] ** (-1 if op.operator.facts.ratio else 1) for op in scaling)
    if math.isclose(found, wanted, rel_tol=_SCALE_TOLERANCE):
        return None
    return scaling[-1], f"the scores are scaled by {found:.5g}, and by {wanted:.5g} in the fused attention"


def _other_mask(fused: Op, ops: list[Op], softmax: Op) -> tuple[Op, str] | None:
    scores, weights = softmax.inputs[0], softmax.outputs[0].summary
    has_mask_tensor = len(fused.inputs) > 3
    if has_mask_tensor or not (scores.summary and weights and scores.layout.numel):
        return None
    queries, keys = (value.shape[-2] for value in fused.inputs[:2])
    if scores.layout.numel % (queries * keys):
        return None
    count = scores.layout.numel // (queries * keys)
    wanted = sum(max(keys - row - 1, 0) for row in range(queries)) if fused.arguments["is_causal"] else 0
    if scores.summary.neg_inf <= wanted * count <= weights.zero:  # a weight may also be 0 by underflow
        return None
    masking = next((op for op in reversed(ops) if op.operator.facts.mask == "applies" and _holds_mask(op)), None)
    found = (scores.summary.neg_inf or weights.zero) // count if masking else 0
    return masking or softmax, f"{found} scores of each head are masked, and {wanted} in the fused attention"


def _holds_mask(op: Op) -> bool:
    summary = op.outputs[0].summary
    return bool(summary and (summary.neg_inf or summary.min <= -SMALLEST_MASK))
