"""Advice on an operand that is too large."""

from analyzer.dataflow.writers import Write
from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.remedies import parameters, zeros
from analyzer.findings.first_bad.remedies.advice import Advice, Birth


def for_size(birth: Birth, place: int) -> Advice:
    op = birth.element.op
    origin, jumper, trail = lineage.size_origin(birth.writers, op.inputs[place])
    evidence = origin, lineage.growth(birth.trace, op, place)
    if jumper and (advice := _at_the_jump(birth, jumper)):
        return advice._replace(evidence=(*evidence, *advice.evidence))
    if trail is None or birth.cause.slug == "large":
        return Advice(evidence=evidence)
    name = parameters.name_of(birth.trace, trail.value)
    if name and parameters.is_small(trail.value) and birth.element.facts.exponential:
        return parameters.extreme(birth.trace, trail.value, name)
    if birth.element.result.layout.itemsize < 4 and birth.element.result.dtype != "bfloat16":
        return Advice(evidence=evidence)  # a wider dtype is the usual cure
    if name:
        is_first = trail.value.step == birth.trace.options.get("first_step", 0)
        grown = f"training has made `{name}` this large: lower the learning rate, or clip the gradients"
        return Advice(f"check how `{name}` is initialised or loaded" if is_first else grown, evidence=evidence)
    if lineage.is_from_outside(birth.writers, trail):
        remedy = "the size comes in with the data: normalise that input, or drop its outliers"
        if own := birth.element.facts.overflow_remedy:
            return Advice(f"{remedy}. If it is right, {own}", op, evidence)
        return Advice(remedy, evidence=evidence)
    return Advice(evidence=evidence)


def _at_the_jump(birth: Birth, jumper: Write) -> Advice | None:
    facts, operands = jumper.op.operator.facts, lineage.operands_of(jumper)
    if facts.ratio:
        return zeros.for_tiny(birth, operands[-1])
    return parameters.behind(birth, operands[0]) if facts.exponential else None
