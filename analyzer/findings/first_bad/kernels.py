"""Causes inside ops that do many things at once. Their other results and their operands' ranges tell what happened."""

import math

import numpy as np

from analyzer.findings.first_bad.overflows import SQUARE_OVERFLOWS, overflow
from analyzer.findings.first_bad.scan import INF, NEG_INF
from analyzer.findings.first_bad.witness import BadElement
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Value
from analyzer.reading.saved import saved_array
from analyzer.words import number
from recorder.rules.facts import Cause

_USE_EPSILON = "use an `eps` above 0"
_SINGULAR = Cause("singular-matrix", "the matrix is singular", "add a small multiple of the identity to it")


def _range(value: Value | None) -> tuple[float, float]:
    return (value.summary.min, value.summary.max) if value and value.summary else (math.nan, math.nan)


def _linear_algebra(element: BadElement) -> Cause | None:
    if element.facts.kernel == "determinant" and element.kind == NEG_INF:
        return _SINGULAR
    if element.facts.kernel == "pivot" and _range(element.op.outputs[-1])[1] > 0:  # the place of a pivot that was 0
        return _SINGULAR
    return None


def _has_zero_pivot(element: BadElement, factor: Value) -> bool:
    has_blocks = _range(element.values.get("pivots"))[0] < 0  # of 2 by 2, in LDL, whose diagonal may well be 0
    if element.op.arguments.get("unitriangular") or has_blocks:
        return False
    elements = saved_array(element.step, factor)
    return _range(factor) == (0, 0) if elements is None else not np.diagonal(elements, axis1=-2, axis2=-1).all()


def _substitution(element: BadElement) -> Cause | None:
    name = element.facts.solves if element.facts.kernel == "triangular" else None
    factor = element.values.get(name or "")
    if factor is None or not _has_zero_pivot(element, factor):
        return None
    explanation = "the matrix is singular: its triangular factor has a 0 on the diagonal"
    remedy = "check the rank of the matrix, or the `info` of its factorisation; `lstsq` and `pinv` take a singular one"
    if element.op.node:
        remedy = "this gradient exists only at full rank: drop the dependent rows or columns, or `detach()` the matrix"
    return Cause("singular-matrix", explanation, remedy, zero=name if _range(factor) == (0, 0) else None)


def _scale_output(element: BadElement) -> int:
    """Which result of a normalisation is 1 / sqrt(variance + eps). RMS norm has no mean before it."""
    return min(len(element.op.outputs) - 1, 2)


def _lacks_epsilon(element: BadElement) -> Cause | None:
    epsilon, outputs = element.op.arguments.get("eps"), element.op.outputs
    if element.facts.kernel != "variance" or not isinstance(epsilon, int | float) or epsilon > 0:
        return None
    scale = outputs[_scale_output(element)].summary if len(outputs) > 1 else None
    if scale and scale.pos_inf and not epsilon:
        return Cause("zero-over-zero", "0 / 0: the variance is 0, and so is `eps`", _USE_EPSILON)
    if scale and scale.nan and epsilon < 0 and max(element.operand_peaks) < SQUARE_OVERFLOWS:
        explanation = f"the square root of a variance plus an `eps` of {number(epsilon)}"
        return Cause("out-of-domain", explanation, _USE_EPSILON)
    return None


def _divides_by_running_variance(element: BadElement) -> Cause | None:
    arguments = element.op.arguments
    is_training = arguments.get("training") or arguments.get("train")  # the second is the backward's
    if is_training or arguments.get("eps") != 0 or _range(element.values.get("running_var"))[0] != 0:
        return None
    return Cause("division-by-zero", "division by 0: a running variance is 0, and so is `eps`", _USE_EPSILON)


def _density(element: BadElement) -> Cause | None:
    if element.facts.kernel != "histogram" or not element.op.arguments.get("density"):
        return None
    first, last = _range(element.values.get("bins") or element.op.outputs[-1])
    if first != last or not (element.values.get("bins") or element.op.outputs[1:]):
        return None
    remedy = "pass edges, or a `range`, whose ends differ in this dtype"
    return Cause("division-by-zero", "a density divides by the width of a bin, which is 0", remedy)


def _attention(element: BadElement) -> Cause | None:
    query, key = element.values.get("query"), element.values.get("key")
    if not (element.facts.attends and query and query.summary and key and key.summary and query.shape):
        return None
    dtype = "float64" if query.dtype == "float64" else "float32"
    if element.output or query.summary.rms * key.summary.peak * query.shape[-1] <= FLOAT_LIMITS[dtype].max:
        return None
    remedy = "find why the queries and keys are this large: check the learning rate, or normalise them"
    return Cause("overflow", f"the products of its queries and keys overflow {dtype}", remedy, huge=True)


def _normalisation(element: BadElement) -> Cause | None:
    if element.facts.kernel == "weight_norm" and _range(element.op.outputs[-1])[0] == 0:
        return Cause("zero-over-zero", "weight norm divides by a norm of 0", "do not initialise this weight to 0")
    variance = _range(element.values.get("running_var"))[0]
    epsilon = element.op.arguments.get("eps", element.op.arguments.get("epsilon"))  # the second is cuDNN's
    if not element.op.arguments.get("training") and variance + (epsilon or 0) < 0:
        remedy = "check where the running statistics were loaded or averaged"
        return Cause("out-of-domain", f"the square root of a running variance of {number(variance)}", remedy)
    operand = element.values.get("input")
    if element.facts.kernel == "variance" and operand and operand.summary:
        dtype = "float64" if operand.dtype == "float64" else "float32"  # narrower ones accumulate in float32
        if operand.summary.peak > math.sqrt(FLOAT_LIMITS[dtype].max):
            remedy = "find why the input is this large: check the learning rate and the scale of the data"
            return Cause("overflow", f"the square of its input overflows {dtype}", remedy, huge=True)
        has_no_pole = (epsilon or 0) > 0 and not variance < 0
        if has_no_pole and element.kind & INF and element.output != _scale_output(element):
            return overflow(element)
    return None


def _fused_update(element: BadElement) -> Cause | None:
    lacks_epsilon = element.facts.kernel == "adam" and element.op.arguments.get("eps") == 0
    if lacks_epsilon and element.number("grads") == 0 and element.number("exp_avg_sqs") == 0:
        return Cause("zero-over-zero", "0 / 0: the gradient is 0, and so is `eps`", _USE_EPSILON)
    return None


def kernel_cause(element: BadElement) -> Cause | None:
    if not element.operands_are_finite:
        return None
    rules = (
        _linear_algebra,
        _substitution,
        _divides_by_running_variance,
        _normalisation,
        _lacks_epsilon,
        _fused_update,
        _density,
        _attention,
    )
    return next(filter(None, (rule(element) for rule in rules)), None)
