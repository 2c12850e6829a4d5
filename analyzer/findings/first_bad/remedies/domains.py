"""Advice on an operand that is below an op's domain. A clamp is right only where rounding put it there."""

from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.remedies import parameters
from analyzer.findings.first_bad.remedies.advice import Advice, Birth
from analyzer.words import number, op_at

_ROUNDING = 0.01


def for_negative(birth: Birth) -> Advice:
    element = birth.element
    operand, found = element.values.get("self"), element.number("self")
    if operand is None or "other" in element.values or found is None or found > 0 or _is_near_edge(birth, found):
        return Advice()
    trail = lineage.unmoved(birth.writers, operand, found)
    if name := parameters.name_of(birth.trace, trail.value):
        return Advice(f"nothing keeps the parameter `{name}` in this domain: learn its log, or take its `softplus`")
    if lineage.is_from_outside(birth.writers, trail):
        where = f"is in `{trail.value.name}`, which came" if trail.value.name else "came"
        evidence = f"the {number(found)} {where} from outside the recording"
        return Advice("check the data: correct or drop such values. A clamp would hide them", evidence=(evidence,))
    if trail.maker is None:
        return Advice()
    op = trail.maker.op
    evidence = f"the {number(found)} comes from {op_at(op)}"
    if op.operator.facts.logarithm or op.operator.facts.in_log_space:
        return Advice("the operand is a logarithm: take its `exp` first, or pass the value itself", op, (evidence,))
    remedy = f"this is no rounding error: if {op_at(op)} may give such numbers, add a `softplus`, `abs` or clamp"
    return Advice(f"{remedy}; if not, the fault is there", element.op, (evidence,))


def _is_near_edge(birth: Birth, found: float) -> bool:
    """Domains end at 0 or at -1. The table's tests tell which."""
    fails = [each.test for each in birth.element.facts.fails if each.arguments == "self"]
    edge = -1 if fails and not any(test(-0.5) for test in fails) else 0
    return found > edge - _ROUNDING
