"""Picks the advice that fits a birth."""

from analyzer.dataflow.writers import Writers
from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.arithmetic import fully_masked_row
from analyzer.findings.first_bad.remedies import domains, libraries, sizes, zeros
from analyzer.findings.first_bad.remedies.advice import Advice, Birth
from analyzer.findings.first_bad.witness import BadElement
from analyzer.reading.model import Op, Value
from recorder.rules.facts import Cause

_FROM_ZERO = ("zero-over-zero", "division-by-zero", "log-of-zero", "infinite-slope")
_ABOUT_INPUTS = ("fully-masked-row", "no-alignment", "intended-inf-in-loss", "repeated-eigenvalues", "foreign-kernel")


def advise(birth: Birth, output: int | None) -> Advice:
    return final(_on_the_origin(birth, output), birth.writers, birth.element.op, birth.cause)


def final(advice: Advice, writers: Writers, op: Op, cause: Cause) -> Advice:
    """Falls back on the cause's own remedy, and asks for no edit of a library."""
    if advice.remedy is None:
        stands = cause.slug in _ABOUT_INPUTS or cause.slug.startswith("compiled-") or cause.remedy is None
        advice = advice._replace(remedy=cause.remedy, edits=None if stands else op)
    inside = advice.edits and libraries.remedy_inside(writers, advice.edits, cause)
    return advice._replace(remedy=inside) if inside else advice


def _on_the_origin(birth: Birth, output: int | None) -> Advice:
    element, cause = birth.element, birth.cause
    if cause.zero and (operand := _zero_operand(birth)):
        if cause.slug in _FROM_ZERO:
            return zeros.for_zero(birth, operand, _role_of_zero(element))
        what = "the other factor" if cause.explanation.endswith("0 * inf") else _role_of_zero(element)
        trail = lineage.trail_of_zero(birth.writers, operand)
        return Advice(evidence=(lineage.zero_origin(birth.writers, trail, what),))
    if cause.slug in _FROM_ZERO[:2] and cause.zero in element.numbers and cause.zero not in element.values:
        return zeros.for_python_zero(birth)
    if cause.huge and (place := lineage.largest_operand(element.op, output)) is not None:
        return sizes.for_size(birth, place)
    if cause.slug == "overflow" and element.facts.divides and (divisor := element.values.get(element.facts.divides[1])):
        return zeros.for_tiny(birth, divisor) or Advice()
    if cause.slug in ("log-of-negative", "out-of-domain") and element.op.node is None:
        return domains.for_negative(birth)
    if cause.slug == "inf-minus-inf" and _subtracts_masked_maximum(birth):
        return Advice(fully_masked_row().remedy, evidence=(fully_masked_row().explanation,))
    return Advice()


def _zero_operand(birth: Birth) -> Value | None:
    """For an infinite slope it is the forward op's."""
    op = birth.element.op
    forward = birth.trace.forward_op(op.step, op.node_index) if birth.cause.slug == "infinite-slope" else None
    if forward is None:
        return birth.element.values.get(birth.cause.zero or "")
    return next((value for value in forward.inputs[:1] if value.summary and value.summary.zero), None)


def _role_of_zero(element: BadElement) -> str:
    is_quotient = element.facts.divides and element.facts.divides[0]
    return "the divisor" if is_quotient and (element.op.node or "Div").startswith("Div") else "the operand"


def _subtracts_masked_maximum(birth: Birth) -> bool:
    """As a softmax that is written out does."""
    other = birth.element.values.get("other")
    write = birth.writers.last(other) if other else None
    if write is None or birth.element.number("other") != -float("inf"):
        return False
    facts = write.op.operator.facts
    return facts.mask == "skips" or facts.in_log_space
