"""Runs a recorded op again, from the trace alone. Torch is imported only once there is something to run."""

import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from analyzer.errors import AnalysisError
from analyzer.findings.replay.answer import Attempt, Replay, Result
from analyzer.findings.replay.compare import compare, judged_outputs
from analyzer.findings.replay.recipe import CannotReplay, recipe_for
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Op
from analyzer.reading.trace import Trace
from analyzer.words import number
from recorder.tracefile.schema import OpFlag

if TYPE_CHECKING:
    from analyzer.findings.replay.execute import Call

__all__ = ["Attempt", "Replay", "Result", "replay"]


def replay(trace: Trace, op: Op | str) -> Replay:
    """`op` is an op of this trace, or its id."""
    op = trace.op(op) if isinstance(op, str) else op
    try:
        _check_is_computation(op)
        recipe = recipe_for(trace, op)
        _require_torch()
        from analyzer.findings.replay.execute import Call

        call = Call(recipe)
    except CannotReplay as refusal:
        return Replay(op, None, str(refusal), gaps=trace.gaps)
    first = call.attempt("recorded")
    reproduced, reason = _judge(call, first)
    wider = [call.attempt(precision) for precision in _wider_precisions(op)] if not first.error else []
    cure = _cure(op, wider) if reproduced else None
    remarks = (*_circumstances(trace, call), *(_about_precision(op, wider, cure) if reproduced else ()))
    return Replay(
        op, reproduced, reason, cure.precision if cure else None, (first, *wider), remarks, trace.gaps, recipe
    )


def _check_is_computation(op: Op) -> None:
    if op.phase == "input":
        raise CannotReplay("no op made the bad value: it came from outside the recording, and this op only read it")
    if op.operator.traits & {"view", "allocates"}:
        raise CannotReplay(f"`{op.operator.short_name}` computes nothing: it only views or allocates memory")
    if op.flags & OpFlag.RAISED:
        raise CannotReplay("the op raised an exception, so there is no result to compare with")


def _require_torch() -> None:
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise AnalysisError("replay needs PyTorch: `pip install torch`; a CPU build is enough") from error


def _judge(call: "Call", attempt: Attempt) -> tuple[bool | None, str]:
    if attempt.error:
        return None, f"it cannot be run on this machine's {call.device}: {attempt.error}"
    reproduced, reason = compare(call.recipe, attempt.outputs)
    if reproduced is False and "random" in call.recipe.op.operator.traits and not call.generator_state:
        return None, f"{reason}; but the op is random, and its generator's state could not be restored"
    if reproduced is False and call.device != call.recipe.device:
        return None, f"{reason}; but it was recorded on {call.recipe.device}, whose kernels are not the CPU's"
    return reproduced, reason


def _wider_precisions(op: Op) -> list[str]:
    coarsest = max((FLOAT_LIMITS[v.dtype].eps for v in op.inputs + op.outputs if v.dtype in FLOAT_LIMITS), default=0.0)
    return [precision for precision in ("float32", "float64") if FLOAT_LIMITS[precision].eps < coarsest]


def _cure(op: Op, wider: Sequence[Attempt]) -> Attempt | None:
    bad = [position for position, value in enumerate(judged_outputs(op)) if value.kinds]
    complete = (attempt for attempt in wider if bad and len(attempt.outputs) == len(op.outputs))
    return next((attempt for attempt in complete if not any(any(attempt.outputs[at].counts) for at in bad)), None)


def _circumstances(trace: Trace, call: "Call") -> Iterator[str]:
    from analyzer.findings.replay.execute import VERSION

    if call.recipe.witness is not None:
        yield "the whole inputs were not saved, so only the one recorded element was run"
    if call.device != call.recipe.device:
        yield f"recorded on {call.recipe.device}, replayed on the CPU"
    recorded = str(trace.setup.get("versions", {}).get("torch", VERSION))
    if recorded != VERSION:
        yield f"recorded with torch {recorded}, replayed with {VERSION}"


def _about_precision(op: Op, wider: Sequence[Attempt], cure: Attempt | None) -> Iterator[str]:
    if cure is None:
        if any(value.kinds for value in judged_outputs(op)) and any(not attempt.error for attempt in wider):
            yield "a wider dtype for this op alone does not cure it; its inputs were already rounded by earlier ops"
        return
    for value, result in zip(op.outputs, cure.outputs, strict=True):
        peak = max(abs(result.min), abs(result.max))
        if value.kinds and value.dtype in FLOAT_LIMITS and peak > FLOAT_LIMITS[value.dtype].max:
            yield f"the result reaches {number(peak)}, too large for {value.dtype}: it must stay in {cure.precision}"
            return
