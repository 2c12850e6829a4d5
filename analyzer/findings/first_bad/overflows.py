"""Overflows: of a result, and of a step inside an op. The op table, a bound or a run in float64 establishes each."""

import math

from analyzer.findings.first_bad.scan import INF, NAN, NEG_INF
from analyzer.findings.first_bad.witness import BadElement
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.words import number
from recorder.rules.facts import Cause

_FLOAT32_MAX = FLOAT_LIMITS["float32"].max  # kernels compute narrower dtypes in float32
SQUARE_OVERFLOWS = math.sqrt(_FLOAT32_MAX)


def _adds_to_lowest(element: BadElement) -> bool:
    limits = FLOAT_LIMITS.get(element.result.dtype)
    if limits is None or element.op.operator.key != "aten.add" or element.kind != NEG_INF:
        return False
    return any(math.isclose(operand, -limits.max, rel_tol=1e-6) for operand in element.numbers.values())


def overflow(element: BadElement, detail: str = "") -> Cause:
    dtype = element.result.dtype
    limit = f", which ends at {number(FLOAT_LIMITS[dtype].max)}" if dtype in FLOAT_LIMITS else ""
    if _adds_to_lowest(element):
        remedy = "`finfo(dtype).min` leaves no room to add to: join the masks as booleans, and use `masked_fill`"
    elif dtype == "float16" or dtype.startswith("float8"):
        remedy = "compute this in float32 or bfloat16, or scale its operands down"
    elif element.facts.overflow_remedy:
        remedy = element.facts.overflow_remedy
    else:
        remedy = "find why the operands are this large: check the learning rate, the scale of the inputs and clipping"
    return Cause("overflow", f"overflow of {dtype}{limit}{': ' * bool(detail)}{detail}", remedy, huge=True)


def _has_no_pole(element: BadElement) -> bool:
    """An op's `fails` are its poles, and they are ruled out only by the numbers that they test."""
    facts = element.facts
    return facts.no_pole and all(element.numbers_for(each.arguments) is not None for each in facts.fails)


def plain_overflow(element: BadElement) -> Cause | None:
    is_power = element.facts.is_power and (element.number("self") or (element.number("exponent") or 0) > 0)
    has_no_pole = _has_no_pole(element) or is_power or "collective" in element.op.operator.traits
    is_finite = element.operands_are_finite or element.facts.has_addend
    return overflow(element) if has_no_pole and is_finite and element.kind & INF else None


def overflow_of_terms(element: BadElement) -> Cause | None:
    """An op with no pole makes a nan only from an inf of its own, for which its operands must be large enough."""
    limits = FLOAT_LIMITS.get(element.result.dtype)
    if not (limits and element.kind == NAN and _has_no_pole(element) and element.operands_are_finite):
        return None
    peaks = element.operand_peaks
    terms = 1 if element.numbers else max((value.layout.numel for value in element.values.values()), default=0)
    largest = max(peaks, default=0.0)
    bound = terms * max(math.prod(max(peak, 1.0) for peak in peaks), largest * largest)
    if element.output in element.facts.scratch or bound <= max(limits.max, _FLOAT32_MAX):
        return None
    return overflow(element, f"a term inside {element.family} became inf, and then nan")


def cured_by_float64(element: BadElement) -> Cause | None:
    peak, dtype = element.float64_peak, element.result.dtype
    if peak is None or not math.isfinite(peak) or dtype not in FLOAT_LIMITS:
        return None
    limit, largest = FLOAT_LIMITS[dtype].max, max(element.operand_peaks, default=0.0)
    if peak > limit:
        return _too_large(element, peak, largest)
    if largest > min(SQUARE_OVERFLOWS, limit / 2):
        return overflow(element, f"a step inside {element.family} does not fit, though the result would")
    explanation = f"{element.family} fails in {dtype}, and is finite in float64 on the same operands"
    wider = "float64" if dtype in ("float32", "complex64") else "float32"
    return Cause("precision", explanation, f"compute this op in {wider}, and cast its result back")


def _is_almost_singular(element: BadElement, peak: float) -> bool:
    """The condition number is about |A| |x| / |b| or more. A Cholesky factor has only the root of |A|."""
    peaks = {name: each.summary.peak for name, each in element.values.items() if each.summary}
    matrix = peaks.pop(element.facts.solves or "", 0.0)
    condition = min(matrix, matrix * matrix) * peak / max([*peaks.values(), 1.0])
    return matrix < SQUARE_OVERFLOWS and condition * FLOAT_LIMITS[element.result.dtype].eps > 1


def _too_large(element: BadElement, peak: float, largest: float) -> Cause:
    detail = f"in float64 the result reaches {number(peak)}"
    if _is_almost_singular(element, peak):
        remedy = "regularise the matrix, or use `lstsq` or `pinv`, which leave out its weakest directions"
        return Cause("singular-matrix", f"the matrix is almost singular: {detail}", remedy)
    if largest <= 1:
        remedy = "find why an operand is this close to 0, or compute this op in a wider dtype"
        return overflow(element, detail)._replace(remedy=remedy, huge=False)
    return overflow(element, detail)
