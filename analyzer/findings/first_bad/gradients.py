"""What the arithmetic inside a built-in backward node means for the forward op that the user wrote."""

from analyzer.findings.first_bad.arithmetic import fully_masked_row
from analyzer.findings.first_bad.backward import loss_is_finite
from analyzer.findings.first_bad.onward import absorber
from analyzer.reading.model import Op
from analyzer.reading.trace import Trace
from analyzer.words import op_at
from recorder.rules.facts import Cause
from recorder.tracefile.schema import Kind

_AT_A_POLE = ("zero-over-zero", "division-by-zero", "log-of-zero", "zero-times-inf", "inf-over-inf")
_STEEP_NODES = ("Sqrt", "Pow", "Acos", "Asin", "Atan2", "Std", "Hypot", "Norm", "LinalgVectorNorm", "Cdist")
_STEEP_AT_ONE = ("AcosBackward", "AsinBackward")
_EIGEN_NODES = ("LinalgEig", "LinalgSvd")


def backward_cause(trace: Trace, op: Op, cause: Cause, *, is_from_mask: bool) -> Cause:
    """`is_from_mask` says that the inf it met was a constant, or came from outside."""
    node, forward = op.node or "", trace.forward_op(op.step, op.node_index)
    name = forward.operator.family if forward else node
    is_all_masked = forward and forward.outputs and forward.outputs[0].kinds == Kind.NEG_INF
    if node.startswith("Logsumexp") and cause.slug == "inf-minus-inf" and is_all_masked:
        return fully_masked_row()._replace(explanation="the gradient of logsumexp over a row that is all -inf")
    if node.startswith("Pow") and cause.slug == "log-of-negative":
        remedy = "raise a positive base (`abs()` or `clamp`), or do not learn the exponent"
        return Cause(cause.slug, "the gradient of an exponent takes the log of its base, which is negative", remedy)
    if cause.slug not in _AT_A_POLE:
        return cause
    if forward and _was_hidden(trace, op, forward):
        end = _end_of_inf(trace, forward)
        return _where_trap(forward, end, cause) if is_from_mask or end is None or _selects(end) else cause
    if node.startswith(_EIGEN_NODES):
        remedy = "add a little noise to the diagonal, or use only the eigenvalues"
        return Cause("repeated-eigenvalues", f"the gradient of {name} divides by the gap between equal values", remedy)
    if node.startswith(_STEEP_NODES):
        remedy = f"keep the operand off that point: add an epsilon inside the {name}, or clamp before it"
        if node.startswith(_STEEP_AT_ONE):
            remedy = f"keep the operand of the {name} off -1 and 1 themselves: `clamp(-1 + 1e-6, 1 - 1e-6)`, in float32"
        return Cause("infinite-slope", f"{name} has an infinite slope here: {cause.explanation}", remedy, cause.zero)
    return cause


def flattened(trace: Trace, op: Op) -> tuple[Op, Op] | None:
    """The node's forward op, if that made an inf, and the op whose flat tail made a finite number of it."""
    forward = trace.forward_op(op.step, op.node_index)
    if forward is None or not _was_hidden(trace, op, forward) or any(value.kinds for value in forward.inputs):
        return None
    end = _end_of_inf(trace, forward)
    return (forward, end) if end and not _selects(end) else None


def _was_hidden(trace: Trace, op: Op, forward: Op) -> bool:
    return any(value.kinds for value in (*forward.outputs, *forward.inputs)) and loss_is_finite(trace.step(op.step))


def _end_of_inf(trace: Trace, forward: Op) -> Op | None:
    """None if no op read it, as when it is sliced away."""
    made = [value for value in forward.outputs if value.kinds]
    return absorber(trace.step(forward.step), made[0], forward.index + 1, None) if made else forward


def _selects(op: Op) -> bool:
    facts = op.operator.facts
    is_softmax = facts.softmax or facts.attends or facts.in_log_space
    return facts.moves or facts.picks or facts.mends or facts.branches or is_softmax or facts.is_loss


def _where_trap(forward: Op, end: Op | None, cause: Cause) -> Cause:
    name = forward.operator.family
    if any(value.kinds for value in forward.inputs):
        explanation = "an operand's inf or nan left the loss finite, but it enters this gradient"
        remedy = "keep it out of this op: apply an inf mask after the op, or replace those elements before it"
        return Cause("where-trap", f"{explanation}: {cause.explanation}", remedy, cause.zero)
    explanation = "the forward inf or nan was discarded, but its branch is still differentiated"
    safe = f"`x.masked_fill(~keep, -torch.inf).{name}()`" if forward.operator.facts.never_zero else None
    remedy = f"mask before the `{name}`, not after it: {safe or '`torch.where(keep, x, 1.0)` in place of its operand'}"
    if end and (end.operator.facts.branches or end.operator.facts.picks):
        remedy = f"{op_at(end)} drops these elements later: clamp or mask the operand before the `{name}`"
    elif end:
        remedy = f"these elements are masked later, by {op_at(end)}: {remedy}"
    return Cause("where-trap", f"{explanation}: {cause.explanation}", remedy, cause.zero)
