"""Causes inside ops that do many things at once. Their other results and their operands' ranges tell what happened."""

import math

from analyzer.findings.first_bad.scan import NEG_INF
from analyzer.findings.first_bad.witness import BadElement
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Value
from analyzer.words import number
from recorder.rules.facts import Cause

_SINGULAR = Cause("singular-matrix", "the matrix is singular", "add a small multiple of the identity to it")


def _range(value: Value | None) -> tuple[float, float]:
    return (value.summary.min, value.summary.max) if value and value.summary else (math.nan, math.nan)


def _linear_algebra(element: BadElement) -> Cause | None:
    if element.facts.kernel == "determinant" and element.kind == NEG_INF:
        return _SINGULAR
    if element.facts.kernel == "pivot" and _range(element.op.outputs[-1])[1] > 0:  # the place of a pivot that was 0
        return _SINGULAR
    return None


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
    return None


def _fused_update(element: BadElement) -> Cause | None:
    lacks_epsilon = element.facts.kernel == "adam" and element.op.arguments.get("eps") == 0
    if lacks_epsilon and element.number("grads") == 0 and element.number("exp_avg_sqs") == 0:
        return Cause("zero-over-zero", "0 / 0: the gradient is 0, and so is `eps`", "use an `eps` above 0")
    return None


def kernel_cause(element: BadElement) -> Cause | None:
    if not element.operands_are_finite:
        return None
    return _linear_algebra(element) or _normalisation(element) or _fused_update(element)
