"""Advice on an operand that is 0, or nearly. An epsilon is advised only where 0 is an ordinary value."""

from collections.abc import Callable
from itertools import chain, pairwise, permutations

from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.lineage import Trail
from analyzer.findings.first_bad.remedies import parameters
from analyzer.findings.first_bad.remedies.advice import Advice, Birth
from analyzer.reading.model import Op, Value
from analyzer.words import op_at, place

_SELECT = "give those elements their own value with `torch.where`, and divide by 1 there"


def for_zero(birth: Birth, operand: Value, what: str) -> Advice:
    write = birth.writers.last(operand) if birth.element.family == "log1p" else None
    if write and write.op.operator.family == "neg" and (advice := _rounded_to_one(birth, write.op.inputs[0])):
        return advice
    trail = lineage.trail_of_zero(birth.writers, operand)
    if lineage.is_all_zeros(trail.value) and (name := parameters.name_of(birth.trace, trail.value)):
        advice = parameters.all_zeros(birth.trace, trail.value, name)
        return Advice(evidence=advice.evidence) if birth.cause.slug == "infinite-slope" else advice
    rules = _FOR_SLOPES if birth.cause.slug == "infinite-slope" else _FOR_POLES
    advice = next(filter(None, (rule(birth, trail) for rule in rules)), Advice())
    return advice._replace(evidence=(lineage.zero_origin(birth.writers, trail, what), *advice.evidence))


def for_python_zero(birth: Birth) -> Advice:
    remedy = "the divisor is a Python number: correct the schedule or count that makes it 0 in this step"
    return Advice(remedy, birth.element.op)


def for_tiny(birth: Birth, operand: Value) -> Advice | None:
    """Where it is the `exp` of something, as a spread or a temperature is."""
    maker = lineage.trail_of_tiny(birth.writers, operand).maker
    if maker is None or not maker.op.operator.facts.never_zero:
        return None
    remedy = f"bound the operand of {op_at(maker.op)} from below, as with a clamp"
    advice = parameters.behind(birth, lineage.operands_of(maker)[0]) or Advice(remedy, maker.op)
    return advice._replace(evidence=(f"a number is almost 0 because of {op_at(maker.op)}", *advice.evidence))


def _takes_log(birth: Birth) -> bool:
    return birth.cause.slug == "log-of-zero"


def _rounded_to_one(birth: Birth, operand: Value) -> Advice | None:
    """The operand is the `p` of `1 - p`, or of `log1p(-p)`."""
    maker = lineage.unmoved(birth.writers, operand).maker
    if maker and maker.op.operator.facts.is_power:
        maker = lineage.unmoved(birth.writers, maker.op.inputs[0]).maker
    if maker is None or not (form := maker.op.operator.facts.complement_form):
        return None
    evidence = f"the result of {op_at(maker.op)} has rounded to 1 in {maker.value.dtype}"
    remedy = f"use a stable form in place of subtracting {maker.op.operator.family}(x) from 1: {form}"
    return Advice(remedy, birth.element.op, (evidence,))


def _complement(birth: Birth, trail: Trail) -> Advice | None:
    op = trail.maker and trail.maker.op
    is_complement = op and op.operator.family == "rsub" and op.arguments.get("other") == 1
    return _rounded_to_one(birth, op.inputs[0]) if op and is_complement else None


def _underflow(birth: Birth, trail: Trail) -> Advice | None:
    if trail.maker is None or not lineage.underflows(trail.maker):
        return None
    normalises = any(op.operator.facts.sums for op in trail.passed)
    if not (normalises or (_takes_log(birth) and not trail.passed)) and (advice := for_tiny(birth, trail.value)):
        return advice
    op = trail.maker.op
    if form := op.operator.facts.log_form:
        then = " in place of this log" if _takes_log(birth) else ", and subtract logs in place of dividing"
        return Advice(f"stay in log space: for {op_at(op)} take {form}{then}", op)
    return Advice(f"compute {op_at(op)} in a wider dtype, or scale its operands up", op)


def _singular_formula(birth: Birth, trail: Trail) -> Advice | None:
    has_root = any(op.operator.facts.has_roots for op in (*trail.ops, *_behind_dividend(birth)))
    is_singular = has_root or (trail.maker and lineage.divides_by_inf(trail.maker)) or _divides_by_itself(birth)
    if not is_singular or _takes_log(birth):
        return None
    remedy = "the formula is singular here, so treat this case apart: use its limit, or a simpler formula"
    return Advice(f"{remedy}. An epsilon would give a wrong number", birth.element.op)


def _behind_dividend(birth: Birth) -> list[Op]:
    """The ops that made the 0 above the line, and the ones before those, such as the `cos` of `1 - cos(x)`."""
    dividend = birth.element.values.get("self") if birth.cause.slug == "zero-over-zero" else None
    if dividend is None or birth.element.op.node:
        return []
    trail = lineage.trail_of_zero(birth.writers, dividend)
    before = map(birth.writers.last, lineage.operands_of(trail.maker)) if trail.maker else ()
    ops = [*trail.ops, *(write.op for write in before if write)]
    return [] if any(op.operator.facts.reduces for op in trail.passed[:1]) else ops


def _divides_by_itself(birth: Birth) -> bool:
    """As `f(x) / x` does, which has a limit where both are 0."""
    pair = [birth.element.values[name] for name in birth.element.facts.divides or () if name in birth.element.values]
    for value, other in permutations(pair, 2):
        write = birth.writers.last(value)
        if write and "pointwise" in write.op.operator.traits and lineage.operands_of(write) == [other]:
            return birth.cause.slug == "zero-over-zero"
    return False


def _nothing_selected(birth: Birth, trail: Trail) -> Advice | None:
    """The divisor counts what a mask selects."""
    is_drawn = trail.maker is not None and trail.maker.op.operator.family == "bernoulli"
    if not any(op.operator.facts.sums for op in trail.passed) or not (is_drawn or _may_be_mask(trail.value)):
        return None
    if birth.cause.slug != "zero-over-zero":
        return Advice("a count is 0, since its mask selects nothing: leave out such rows or batches")
    remedy = "a count is 0, since its mask selects nothing: leave out such rows, or divide by `count.clamp(min=1)`"
    return Advice(remedy, birth.element.op)


def _may_be_mask(value: Value) -> bool:
    """Zeros and ones are the only numbers in [0, 1] whose mean is the share of those that are not 0."""
    summary, numel = value.summary, value.layout.numel
    if summary is None or not 0 <= summary.min <= summary.max <= 1:
        return False
    return value.dtype == "bool" or (summary.max == 1 and abs(summary.mean * numel - (numel - summary.zero)) < 0.01)


def _no_spread(birth: Birth, trail: Trail) -> Advice | None:
    if trail.maker is None or not trail.maker.op.operator.facts.spread:
        return None
    op = trail.maker.op
    remedy = f"add an epsilon to that `{op.operator.family}`, or drop constant inputs if there should be none"
    return Advice(remedy, op, ("its input is constant along the reduced dimension",))


def _no_length(birth: Birth, trail: Trail) -> Advice | None:
    pairs = pairwise(trail.ops)
    roots_of_sums = (op for op, inner in pairs if op.operator.family == "sqrt" and inner.operator.facts.sums)
    op = next(chain((op for op in trail.ops if op.operator.facts.measures_length), roots_of_sums), None)
    remedy = "a vector has no length, and so no direction: clamp the norm as `F.normalize` does, or skip such vectors"
    return Advice(remedy, op) if op and not _takes_log(birth) else None


def _clamped_at_zero(birth: Birth, trail: Trail) -> Advice | None:
    op = trail.maker and trail.maker.op
    if op and op.operator.family == "relu" and birth.cause.slug in ("log-of-zero", "division-by-zero"):
        return Advice(f"{op_at(op)} gives 0 for every negative number: use `softplus` for what must be positive", op)
    if op is None or op.operator.family not in ("clamp", "clamp_min") or op.arguments.get("min") != 0:
        return None
    return Advice(f"the clamp at {place(op.location)} allows 0: raise its lower bound to a small positive number", op)


def _in_the_data(birth: Birth, trail: Trail) -> Advice | None:
    if not lineage.is_from_outside(birth.writers, trail):
        return None
    name = parameters.name_of(birth.trace, trail.value)
    remedy = "the 0 is in the data: check whether it should be, and drop or mask those elements"
    return Advice(f"keep the parameter `{name}` from 0, as by a `softplus`" if name else remedy)


def _any_division(birth: Birth, trail: Trail) -> Advice | None:
    if _takes_log(birth):
        return None
    if birth.cause.slug == "zero-over-zero":
        remedy = f"decide what the result is where both are 0: {_SELECT}. An epsilon is right only if that is 0"
    else:
        zero = f"the result of {op_at(trail.maker.op)}" if trail.maker else "the divisor"
        remedy = f"find why {zero} is 0 there. If it may be, {_SELECT}; an epsilon gives a huge number"
    return Advice(remedy, birth.element.op)


_Rule = Callable[[Birth, Trail], Advice | None]
_FOR_SLOPES: tuple[_Rule, ...] = (_clamped_at_zero,)
_FOR_POLES: tuple[_Rule, ...] = (
    _complement,
    _underflow,
    _singular_formula,
    _no_length,
    _nothing_selected,
    _no_spread,
    _clamped_at_zero,
    _in_the_data,
    _any_division,
)
