"""Names the cause of a birth from the numbers at its witness. Each rule answers only when they establish it."""

import math
from collections.abc import Callable

from analyzer.findings.first_bad.kernels import kernel_cause
from analyzer.findings.first_bad.overflows import cured_by_float64, overflow, overflow_of_terms, plain_overflow
from analyzer.findings.first_bad.scan import INF, KIND_NAMES, LARGE, NAN
from analyzer.findings.first_bad.witness import BadElement
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.saved import saved_array
from analyzer.words import number
from recorder.rules.facts import Cause

_MEAN = 1  # among a loss's reductions


def _from_table(element: BadElement) -> Cause | None:
    for arguments, test, cause in element.facts.fails:
        if (operands := element.numbers_for(arguments)) is not None and test(*operands):
            return cause._replace(explanation=cause.explanation.format(*map(number, operands), op=element.family))
    return None


def _at_complex_zero(element: BadElement, above: str | None, below: str) -> tuple[float | None, float | None]:
    """A complex result has no witness. These are the magnitudes where a saved divisor is 0, if it is anywhere."""
    operands = (element.values.get(name or "") for name in (above, below))
    tops, bottoms = (saved_array(element.step, each) if each else None for each in operands)
    if bottoms is None or bottoms.all() or not element.operands_are_finite:
        return None, None
    return (0.0 if tops is not None and not (tops * (bottoms == 0)).any() else None), 0.0


def _division(element: BadElement) -> Cause | None:
    inverts = element.facts.is_power and (element.number("exponent") or 0) < 0
    if not (names := (None, "self") if inverts else element.facts.divides):
        return None
    top = element.number(names[0]) if names[0] else 1.0
    name = names[1] if names[1] in element.op.arguments else "scalar"
    bottom = element.number(name)
    if bottom is None and element.result.dtype.startswith("complex"):
        top, bottom = _at_complex_zero(element, names[0], name)
    if bottom is not None and top is not None and math.isinf(top) and math.isinf(bottom):
        return Cause("inf-over-inf", "inf / inf", "keep the inf out of this division")
    remedy = "keep the divisor away from 0 (clamp it, or add an epsilon), or leave these elements out before dividing"
    if bottom != 0:
        if not (bottom and element.kind & INF and element.operands_are_finite):
            return None
        if top is not None and abs(top * bottom) < 1:  # the divisor is further from 1 than the dividend
            return Cause("overflow", overflow(element, "the divisor is almost 0").explanation, remedy)
        return overflow(element)
    if top == 0:
        return Cause("zero-over-zero", "0 / 0", remedy, zero=name)
    return Cause("division-by-zero", "division by 0", remedy, zero=name)


def _remainder(element: BadElement) -> Cause | None:
    top, bottom, limits = element.number("self"), element.number("other"), FLOAT_LIMITS.get(element.result.dtype)
    if not (element.facts.divides and element.facts.jumps and element.operands_are_finite and limits):
        return None
    return overflow(element, "the quotient does not fit") if top and bottom and abs(top / bottom) > limits.max else None


def _infinities(element: BadElement) -> Cause | None:
    operands = list(element.numbers.values())
    infinite = sum(map(math.isinf, operands))
    if element.kind != NAN:
        return None
    if element.facts.multiplies and infinite and 0 in operands:
        zero = next(name for name, operand in element.numbers.items() if operand == 0)
        remedy = "set the inf to 0 with `masked_fill` before multiplying; to apply a mask, fill in place of multiplying"
        return Cause("zero-times-inf", "0 * inf", remedy, zero=zero)
    if (element.facts.adds and infinite > 1) or _cancels_infs(element):
        remedy = "use a large finite number in place of the inf, or mask after this op"
        return Cause("inf-minus-inf", "inf - inf", remedy)
    if element.facts.matmul and any(row["pos_inf"] or row["neg_inf"] for row in element.slices.values()):
        remedy = "replace the inf before this op; a max over a fully masked row leaves one, for example"
        return Cause("inf-in-product", "an inf in a matrix product gives inf - inf or 0 * inf", remedy)
    return None


def _cancels_infs(element: BadElement) -> bool:
    kinds = {name: value.kinds for name, value in element.values.items()}
    if element.facts.distance:
        return bool(kinds.get("self", 0) & kinds.get("target", 0) & INF)
    if not element.facts.adds_row:
        return False
    row = element.slices.get("self")
    return bool(row["pos_inf"] and row["neg_inf"]) if row else kinds.get("self") == INF


def fully_masked_row() -> Cause:
    remedy = "check that the mask is not inverted; in an empty row, leave one position unmasked and drop the result"
    return Cause("fully-masked-row", "every element of a row is masked with -inf", remedy)


def _softmax(element: BadElement) -> Cause | None:
    row = element.slices.get("self")
    if not element.facts.softmax or row is None:
        return None
    if row["neg_inf"] == row["numel"]:
        return fully_masked_row()
    return (
        Cause("inf-minus-inf", "a row holds +inf, so softmax computes inf - inf", "mask with -inf, not +inf")
        if row["pos_inf"]
        else None
    )


def _weights_cancel(element: BadElement) -> Cause | None:
    weights, total = element.values.get("weight"), element.op.outputs[-1].summary
    if not (element.facts.picks_targets and element.op.arguments.get("reduction") == _MEAN and weights and total):
        return None
    if total.max != 0 or not (weights.summary and weights.summary.min < 0):
        return None
    remedy = "use class weights that are not negative"
    return Cause("division-by-zero", "the mean divides by the sum of its targets' weights, which is 0", remedy)


def _empty_mean(element: BadElement) -> Cause | None:
    operand = element.values.get("self")
    if operand is None or element.kind != NAN:
        return None
    weight = element.op.outputs[-1].summary if element.facts.picks_targets else None
    if (element.facts.averages and not operand.layout.numel) or (weight and weight.max == 0):
        what = "every target is ignored, so the mean is over no elements" if weight else "a mean over no elements"
        return Cause(
            "empty-mean", what, "skip this term when nothing is selected, or divide its sum by `count.clamp(min=1)`"
        )
    return None


def _spread_of_too_few(element: BadElement) -> Cause | None:
    operand, correction = element.values.get("self"), element.op.arguments.get("correction")
    if operand is None or not element.facts.spread:
        return None
    count = operand.layout.numel // max(element.result.layout.numel, 1)
    if not count:
        return Cause("too-few-elements", "the spread of no elements", "skip this term when nothing is selected")
    if count <= (1 if correction is None else correction) and not element.output:
        remedy = "pass `correction=0`, or drop batches this small (`drop_last=True`)"
        return Cause("too-few-elements", f"the unbiased spread of {count} element{'s' * (count != 1)}", remedy)
    return None


def _ctc(element: BadElement) -> Cause | None:
    """A sum of finite log-probabilities is finite, so an infinite loss is a sum over no alignments."""
    scores = element.values.get("log_probs")
    if element.facts.kernel != "ctc" or element.kind == NAN or not (scores and scores.summary) or scores.kinds:
        return None
    if scores.summary.peak * scores.shape[0] >= FLOAT_LIMITS[scores.dtype].max:
        return None
    explanation = "a target has no alignment: it needs a frame for each label, and one more for each repeat"
    return Cause("no-alignment", explanation, "drop such samples, or pass `zero_infinity=True`")


def _cast(element: BadElement) -> Cause | None:
    operand, limits = element.values.get("src") or element.values.get("self"), FLOAT_LIMITS.get(element.result.dtype)
    if not (element.facts.copies and operand and operand.summary and limits) or operand.summary.peak <= limits.max:
        return None
    explanation = f"a cast from {operand.dtype} to {element.result.dtype}, which ends at {number(limits.max)}"
    return Cause(
        "cast-overflow",
        explanation,
        "rescale or clamp before the cast, or keep this tensor in a wider dtype",
        huge=True,
    )


_RULES: tuple[Callable[[BadElement], Cause | None], ...] = (
    _from_table,
    _division,
    _remainder,
    _infinities,
    _softmax,
    _weights_cancel,
    _empty_mean,
    _spread_of_too_few,
    _ctc,
    _cast,
    kernel_cause,
    plain_overflow,
    cured_by_float64,
    overflow_of_terms,
)


def cause_of(element: BadElement) -> Cause:
    if element.kind == LARGE:
        peak = element.result.summary.peak if element.result.summary else math.nan
        return Cause("large", f"the result reaches {number(peak)}", huge=True)
    for rule in _RULES:
        if cause := rule(element):
            return cause
    operands = "finite operands" if element.operands_are_finite else "operands that hold an inf"
    return Cause("unknown", f"{KIND_NAMES[element.kind]} from {operands}; the recorded numbers do not show why")
