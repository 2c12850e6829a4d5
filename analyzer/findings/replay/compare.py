"""Judges a replayed result against the recorded one."""

import math
from collections.abc import Sequence

from analyzer.findings.replay.answer import Result
from analyzer.findings.replay.recipe import Recipe
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Op, Value, kind_of

_ROUNDING = 16  # in units of the last place of the largest element: another machine sums in another order
_KINDS = ("nan", "inf", "-inf")


def counts_text(counts: Sequence[int]) -> str:
    return (
        ", ".join(f"{count:,} {kind}" for kind, count in zip(_KINDS, counts, strict=True) if count) or "no inf or nan"
    )


def judged_outputs(op: Op) -> Sequence[Value]:
    """CTC's second output is a table for its backward that holds -inf by design and is partly never written."""
    return op.outputs[:1] if op.operator.facts.kernel == "ctc" else op.outputs


def compare(recipe: Recipe, results: Sequence[Result]) -> tuple[bool | None, str]:
    recorded = recipe.op.outputs
    if len(results) != len(recorded):
        return None, f"the replay has {len(results)} outputs, and the trace {len(recorded)}"
    if recipe.witness is not None:
        return _compare_witness(recipe, results[recipe.witness["output"]])
    pairs = [
        (value, result) for value, result in zip(judged_outputs(recipe.op), results, strict=False) if value.summary
    ]
    if not pairs:
        return None, "the trace holds no summary of its outputs to compare with"
    if any(value.kinds for value, _ in pairs):
        return _compare_non_finite([(value, result) for value, result in pairs if value.kinds])
    # A byte tensor beside floating-point results is a kernel's workspace, which differs from run to run.
    for value, result in [pair for pair in pairs if pair[0].dtype != "uint8"] or pairs:
        if difference := _difference(value, result):
            return False, f"output{recorded.index(value)} differs: {difference}"
    return True, "the result has the recorded range, rms and samples, within rounding"


def _counts(value: Value) -> tuple[int, int, int]:
    return (value.summary.nan, value.summary.pos_inf, value.summary.neg_inf) if value.summary else (0, 0, 0)


def _compare_non_finite(pairs: Sequence[tuple[Value, Result]]) -> tuple[bool, str]:
    then = [sum(counts) for counts in zip(*(_counts(value) for value, _ in pairs), strict=True)]
    now = [sum(counts) for counts in zip(*(result.counts for _, result in pairs), strict=True)]
    if now == then:
        return True, f"{counts_text(now)}, as recorded"
    same_kinds = all(again or not before for before, again in zip(then, now, strict=True))
    return same_kinds, f"{counts_text(now)}, where the trace has {counts_text(then)}"


def _compare_witness(recipe: Recipe, result: Result) -> tuple[bool | None, str]:
    witness = recipe.witness or {}
    if kind_of(result.samples[0]) == kind_of(float(witness["result"])):
        return True, f"{counts_text(result.counts)} from the element at {witness['index']}, as recorded"
    return None, f"the element at {witness['index']} gives {result.samples[0]} on its own, not {witness['result']}"


def _difference(value: Value, result: Result) -> str | None:
    summary = value.summary
    if (value.dtype, value.shape) != (result.dtype, result.shape):
        return f"it is {result.dtype} {list(result.shape)}, not {value.dtype} {list(value.shape)}"
    if any(result.counts):
        return f"it holds {counts_text(result.counts)}, and the recorded one was finite"
    if summary is None or math.isnan(result.min) or value.dtype.startswith("complex"):
        return None
    eps = FLOAT_LIMITS[value.dtype].eps if value.dtype in FLOAT_LIMITS else 0.0
    tolerance = min(_ROUNDING * eps, 0.02) * summary.peak
    figures = [("min", summary.min, result.min), ("max", summary.max, result.max)]
    figures += [("sample", *pair) for pair in zip(summary.samples, result.samples, strict=True) if value.ordered]
    for name, then, now in figures:
        if abs(then - now) > tolerance:
            return f"its {name} is {now:.9g}, not {then:.9g}"
    if abs(summary.rms - result.rms) > tolerance + 1e-4 * summary.rms:  # summaries may be summed in float32
        return f"its rms is {result.rms:.9g}, not {summary.rms:.9g}"
    return None
