"""What to say of an op that stands for compiled code or a foreign kernel, or that comes from a region's re-run."""

from collections.abc import Iterator
from typing import Any

from analyzer.reading.model import Op
from analyzer.reading.step import Step
from recorder.rules.facts import Cause

_HALVES = ("float16", "bfloat16")
_ROUNDING = ("overflow", "cast-overflow")


def hidden_cause(step: Step, op: Op) -> Cause | None:
    """For an op whose inside is not seen."""
    namespace, _, rest = op.name.partition(".")
    if namespace in ("function", "triton"):
        what = f"the Triton kernel `{rest.partition('.')[0]}`" if namespace == "triton" else f"a kernel in `{rest}`"
        remedy = "call it on the inputs that `show` lists, and compare it with the same arithmetic in plain torch"
        return Cause("foreign-kernel", f"{what} made it, and its inside is not seen", remedy)
    if namespace != "compiled":
        return None
    rerun = _rerun_of(step, op)
    if "differs" in rerun:
        script = (
            f"; `{rerun['script']}`, beside the trace, shows it and is fit for a bug report"
            if "script" in rerun
            else ""
        )
        return Cause(
            "compiled-only",
            "only the compiled kernels make it: op by op, the same graph does not on the same inputs",
            f"fused kernels round differently, so give the arithmetic a margin, or leave this part uncompiled{script}",
        )
    reason = f", and its graph was not run again: {rerun['refusal']}" if rerun else ""
    remedy = "record again with `eager=True` to see the op"
    return Cause("compiled-region", f"the ops inside compiled code are not seen{reason}", remedy)


def rerun_lines(step: Step, op: Op, cause: Cause) -> Iterator[str]:
    if not op.is_rerun or op.name.startswith("compiled."):
        return
    yield "inside compiled code: its graph was run again op by op, on the inputs that it had"
    is_fused = "pointwise" in op.operator.traits or op.operator.facts.sums or op.operator.facts.copies
    if cause.slug in _ROUNDING and is_fused and any(value.dtype in _HALVES for value in op.outputs):
        yield "compiled kernels may keep this in float32 and not overflow here, so the blame may lie with a later op"
    elif _rerun_of(step, op).get("differs"):
        yield "the re-run's infs and nans differ from the compiled kernels', so the blame may lie with another op"


def _rerun_of(step: Step, op: Op) -> dict[str, Any]:
    return next((note.facts for note in step.notes("rerun") if note.op <= op.index < note.facts["stop"]), {})
