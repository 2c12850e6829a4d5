"""Two results with the same mask may differ elsewhere, and then the mask is not why their comparison failed."""

from collections.abc import Callable

from analyzer.findings.ops import OpFilter, ops
from analyzer.reading.model import Frame, Value
from analyzer.reading.trace import Trace

_COMPARISONS = ("eq", "ne", "equal", "isclose", "allclose")


def held_by_both_sides(trace: Trace, step: int, is_failing: Callable[[Frame | None], bool]) -> set[str]:
    """Of "nan" and "inf", what two values that a failing line compares hold in equal numbers."""
    for op in ops(trace, OpFilter(steps=str(step))):
        if op.operator.family in _COMPARISONS and len(op.inputs) == 2 and is_failing(op.location):
            left, right = op.inputs
            if left.id != right.id and (counts := _counts(left)) == _counts(right) and any(counts):
                return {kind for kind, count in zip(("nan", "inf", "inf"), counts, strict=True) if count}
    return set()


def _counts(value: Value) -> tuple[int, ...]:
    return (value.summary.nan, value.summary.pos_inf, value.summary.neg_inf) if value.summary else ()
