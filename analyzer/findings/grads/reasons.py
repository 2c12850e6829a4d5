"""Says why a tensor does not learn, and on which line."""

import math
from collections import defaultdict
from functools import cache, cached_property, partial

import numpy as np

from analyzer.dataflow.autograd import autograd
from analyzer.dataflow.index import dataflow, producer
from analyzer.findings.grads import upstream
from analyzer.findings.grads.answer import Reason
from analyzer.findings.grads.cuts import Cuts, Fate, How, forward_reads
from analyzer.findings.grads.marks import mark_rows
from analyzer.findings.grads.norms import gradient_norms
from analyzer.findings.grads.sightings import Sighting
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Frame, Node, Op, Value, library_frame, own_frame
from analyzer.reading.step import Step
from analyzer.words import number
from recorder.tracefile.schema import NO_ROW, Phase, Role, ValueFlag

Stack = tuple[Frame, ...]

_IF_MEANT = "if it is not meant to learn, set `requires_grad=False`"
_CUTS = {
    How.DETACHED: (
        "detach",
        "`detach` or `.data` cuts the way to the loss",
        f"use the tensor itself here; {_IF_MEANT}",
    ),
    How.NO_GRAD: (
        "no-grad",
        "`{op}` ran under `no_grad` or `inference_mode`, which cuts the way to the loss",
        f"run this line with gradients on; {_IF_MEANT}",
    ),
    How.INTEGER: (
        "integer",
        "the way to the loss goes through the {dtype} result of `{op}`, which can have no gradient",
        "keep it in floating point, or use a straight-through estimate: `x + (f(x) - x).detach()`",
    ),
    How.REWRAPPED: (
        "re-wrapped",
        "the data is wrapped in a new tensor, which has no history, and the loss uses that",
        "use the tensor itself; join tensors with `torch.stack`, and convert them with `.to()`",
    ),
    How.REWRAPPED_UNSEEN: (
        "re-wrapped",
        "before this line the data is wrapped in a new leaf, as by `nn.Parameter(x)`, and the loss uses that",
        "use the tensor itself",
    ),
    How.LEFT_DETACHED: (
        "detach",
        "nothing computed from it reaches the loss inside torch; it is detached here, as for `.numpy()`",
        f"compute the loss from it with torch operations; {_IF_MEANT}",
    ),
    How.LEFT_AS_NUMBER: (
        "python-number",
        "nothing computed from it reaches the loss as a tensor; here it becomes a Python number, which has no gradient",
        "keep it a tensor until after `backward`",
    ),
    How.DEAD_END: (
        "unused",
        "it is read, but what is computed from it never reaches the loss; this is where that ends",
        f"add the result to the loss; {_IF_MEANT}",
    ),
}
_NOISE = 1e-5  # about a hundred float32 roundings
_MAKE_A_LEAF = "reshape or convert first, and only then call `nn.Parameter` or `requires_grad_()`"


class Reasons:
    """The reasons that one step can give."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._origins = cache(partial(upstream.origins, step))

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self.step)

    def first_use(self, sighting: Sighting) -> int | None:
        return next(iter(forward_reads(self.step, sighting.storage)[0][:1].tolist()), None)

    def _first_stack(self, sighting: Sighting) -> Stack:
        index = self.first_use(sighting)
        return () if index is None else self.step.op(index).stack

    def _value(self, sighting: Sighting) -> Value:
        return self.step.value(sighting.value)

    def _start(self, sighting: Sighting) -> int | None:
        return sighting.node if sighting.node != NO_ROW else autograd(self.step).collector(self._value(sighting))

    def is_in_graph(self, sighting: Sighting) -> bool:
        return self._start(sighting) is not None

    def _origin(self, sighting: Sighting, fault: upstream.Fault) -> Node | None:
        start = self._start(sighting)
        origin = None if start is None else self._origins(fault).get(start)
        return None if origin is None else self.step.node(origin)

    def frozen(self, sighting: Sighting) -> Reason:
        fate = None if sighting.parameter else self._cuts.cut_before(self._value(sighting))
        return self._cut(fate) if fate else _reason("frozen", "`requires_grad` is False", self._first_stack(sighting))

    def no_gradient(self, sighting: Sighting) -> Reason:
        node = self._origin(sighting, "missing")
        if node and node.name.startswith("Compiled"):
            remedy = "record with `eager=True` to see the line"
            return _reason("compiled", "the way to the loss is cut inside a compiled region", node.stack, remedy)
        if node and not node.name[-1].isdigit():  # torch's own nodes withhold only what was not asked for
            explanation = f"`{node.name}` received a gradient and passed none on"
            return _reason("backward-none", explanation, node.stack, "return a gradient for this input in `backward`")
        value = self._value(sighting)
        fate = self._cuts.fate(value)
        if fate is None:
            remedy = f"check that the forward pass uses this very tensor and not a copy; {_IF_MEANT}"
            return _reason("unused", "no op of the forward pass reads it", (), remedy)
        if fate.how != How.CONNECTED:
            return self._cut(fate)
        if not self.is_in_graph(sighting) and (detach := self._cuts.detach_of(value)):
            return self._cut(Fate(How.REWRAPPED, detach.index))
        if not sighting.leaf and not self.is_in_graph(sighting):
            return _reason("unused", "the loss uses its data, but not through this tensor")
        explanation = "it feeds the loss, but no backward pass stored a gradient for it, as with `inputs=` or `grad()`"
        return _reason("not-requested", explanation, self._first_stack(sighting))

    def _cut(self, fate: Fate) -> Reason:
        op = self.step.op(fate.op)
        slug, explanation, remedy = _CUTS[fate.how]
        dtype = next((value.dtype for value in op.outputs if value.dtype not in FLOAT_LIMITS), "")
        if fate.how == How.NO_GRAD and any(
            frame.origin == "torch" and frame.file.endswith("checkpoint.py") for frame in op.stack
        ):
            remedy = "a reentrant `checkpoint` needs an input that requires grad; pass `use_reentrant=False`"
        return _reason(slug, explanation.format(op=op.operator.short_name, dtype=dtype), op.stack, remedy)

    def zero(self, sighting: Sighting) -> Reason:
        node = self._origin(sighting, "zero")
        if node is None:
            return _reason("all-zero", "its gradient is all zero", self._first_stack(sighting))
        explanation = f"its gradient is all zero: `{node.name}` received a gradient and passed on only zeros"
        remedy = "look here for a flat function, a saturated or dead activation, a factor of 0, or an underflow"
        return _reason("all-zero", explanation, node.stack, remedy)

    def non_finite(self, sighting: Sighting) -> Reason:
        remedy = "`nananalyze first-bad` follows it back to where it was born"
        node = self._origin(sighting, "non-finite")
        explanation = f"its gradient holds inf or nan in step {sighting.step}"
        if node is None:
            return _reason("non-finite", explanation, (), remedy)
        return _reason("non-finite", f"{explanation}, first sent by `{node.name}`", node.stack, remedy)

    def stale_copy(self, sighting: Sighting) -> Reason | None:
        """The leaf gets gradients and updates, but the model goes on reading a copy that was made once."""
        start = self._start(sighting)
        found = None if start is None else upstream.stale_copy(self.step, start)
        if found is None or self.first_use(sighting) is not None:
            return None
        copy, user = found
        explanation = (
            "the model reads a copy of it, made once by `.to()`, `reshape` or `clone`, which no update reaches"
        )
        return _reason("not-leaf", explanation, copy.stack or user.stack, _MAKE_A_LEAF)

    def not_leaf(self, sighting: Sighting) -> Reason | None:
        """A tensor that stands in for a weight, but is only another form of a leaf that nothing updates."""
        leaf = None if sighting.node == NO_ROW else upstream.leaf_behind(self.step, sighting.node)
        if not sighting.parameter and (leaf is None or not self._is_stray(leaf)):
            return None
        made_on = () if sighting.node == NO_ROW else self.step.node(sighting.node).stack
        explanation = "it is not a leaf, but the result of a reshape, `.to()` or other op, so it keeps no gradient"
        return _reason("not-leaf", explanation, made_on or self._first_stack(sighting), _MAKE_A_LEAF)

    def _is_stray(self, leaf: Value) -> bool:
        """Neither a parameter nor computed from other tensors, as the inputs that a checkpoint detaches are."""
        step = self.step
        marked = step.column("marks", "value")[step.column("marks", "role") == Role.PARAMETER]
        maker = producer(step, leaf)
        is_computed = maker is not None and bool(maker.inputs) and not leaf.flags & ValueFlag.OUTSIDE
        return not is_computed and leaf.storage not in step.column("values", "storage")[marked]

    def no_optimizer(self, sighting: Sighting) -> Reason:
        remedy = f"build the optimizer after the model is complete, or add it with `add_param_group`; {_IF_MEANT}"
        explanation = "it gets a gradient, but no optimizer that stepped holds it"
        return _reason("no-optimizer", explanation, self._first_stack(sighting), remedy)

    def unmoved(self, sighting: Sighting) -> Reason:
        """For a parameter that had a gradient, and whose optimizer stepped."""
        write = self._last_write(sighting)
        stack = write.stack if write else self._update_stack(sighting)
        if sighting.content_at_update in ("none", "zero"):
            others_have_gradients = sighting.optimizer in self._optimizers_with_gradients
            if others_have_gradients and (detach := self._cuts.detach_of(self._value(sighting))):
                return self._cut(Fate(How.REWRAPPED, detach.index))  # the gradient went to a leaf that shares its data
            explanation = "`backward` made a gradient for its data, but by the optimizer's step it had none"
            return _reason("cleared", explanation, stack, "call `zero_grad` before `backward`, or after `step`")
        rates = self._learning_rates(sighting)
        if rates and not any(rates):
            return _reason("zero-lr", "the learning rate is 0", stack, "check the schedule, or record later steps")
        if write is None:
            return _reason("not-written", f"{sighting.optimizer} stepped, but wrote nothing to it", stack)
        if 0 in rates and not _has_effect(write):
            return _reason("zero-lr", "the learning rate of its group is 0", stack, "check the groups and the schedule")
        value = self._value(sighting)
        if self._is_noise(sighting):
            explanation = "its gradient is only rounding noise, as for a bias before a softmax or a normalisation"
            return _reason("negligible", explanation, self._first_stack(sighting), "none is needed; it can be removed")
        explanation = f"the update is lost to rounding in {value.dtype}"
        remedy = "raise the learning rate"
        if value.dtype in ("float16", "bfloat16"):
            remedy = "keep the weights in float32 and use autocast, or raise the learning rate"
        return _reason("rounding", explanation + _spacing(value), stack, remedy)

    def _is_noise(self, sighting: Sighting) -> bool:
        """Vanishing gradients shrink a whole layer; a gradient that cancels shrinks one tensor of it."""
        layer = (self._value(sighting).name or "").rpartition(".")[0]
        return sighting.norm is not None and sighting.norm < _NOISE * max(self._norms_by_layer[layer], default=0.0)

    @cached_property
    def _norms_by_layer(self) -> dict[str, list[float]]:
        norms = defaultdict[str, list[float]](list)
        for name, norm in gradient_norms(self.step).items():
            norms[name.rpartition(".")[0]].append(norm)
        return norms

    @cached_property
    def _optimizers_with_gradients(self) -> set[str | None]:
        """`zero_grad` clears all the gradients of an optimizer, so it did not run on these."""
        marks = (mark for mark in mark_rows(self.step, Role.GRADIENT) if mark.value != NO_ROW)
        return {self.step.texts.name(mark.optimizer) for mark in marks if self.step.value_peaks[mark.value]}

    def _learning_rates(self, sighting: Sighting) -> list[float]:
        updates = [note.facts for note in self.step.notes("update") if note.op <= sighting.update_position]
        own = [facts for facts in updates if facts["optimizer"] == sighting.optimizer] or updates
        rates = (group.get("lr") for facts in own[-1:] for group in facts["groups"])
        return [float(rate) for rate in rates if isinstance(rate, int | float)]

    def _last_write(self, sighting: Sighting) -> Op | None:
        step, writers = self.step, dataflow(self.step).outputs(self._value(sighting).storage).ops
        ops = (step.op(index) for index in reversed(writers[writers < sighting.update_position].tolist()))
        return next((op for op in ops if op.phase == "optimizer" and "view" not in op.operator.traits), None)

    def _update_stack(self, sighting: Sighting) -> Stack:
        ops = np.flatnonzero(self.step.column("ops", "phase")[: sighting.update_position] == Phase.OPTIMIZER)
        return self.step.op(int(ops[-1])).stack if len(ops) else self._first_stack(sighting)


def _reason(slug: str, explanation: str, stack: Stack = (), remedy: str | None = None) -> Reason:
    inner = library_frame(stack)
    return Reason(slug, explanation, own_frame(stack), remedy, inner if inner and inner.origin == "library" else None)


def _has_effect(write: Op) -> bool:
    """False if the step size that the optimizer passed to the op is 0."""
    sizes = [write.arguments[name] for name in ("alpha", "value", "scalars", "lr") if name in write.arguments]
    return not any(size == 0 or (isinstance(size, list) and not any(size)) for size in sizes)


def _spacing(value: Value) -> str:
    if value.summary is None or not value.summary.rms > 0 or value.dtype not in FLOAT_LIMITS:
        return ""
    gap = FLOAT_LIMITS[value.dtype].eps * 2.0 ** math.floor(math.log2(value.summary.rms))
    return f", whose numbers near {number(value.summary.rms)} are {number(gap)} apart"
