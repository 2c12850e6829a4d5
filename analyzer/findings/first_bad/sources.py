"""Puts a carrier into words: its cause, a remedy, and the evidence."""

from dataclasses import replace

import numpy as np

from analyzer.dataflow.writers import Writers
from analyzer.findings.first_bad import gradients, lineage, regions
from analyzer.findings.first_bad.answer import Source
from analyzer.findings.first_bad.arithmetic import cause_of, fully_masked_row
from analyzer.findings.first_bad.flow import Carrier, Flow, Origin
from analyzer.findings.first_bad.meetings import births_behind
from analyzer.findings.first_bad.remedies.advice import Advice, Birth
from analyzer.findings.first_bad.remedies.choice import advise, final
from analyzer.findings.first_bad.remedies.settings import broken_setting
from analyzer.findings.first_bad.scan import KIND_NAMES, LARGE, NAN, each_kind
from analyzer.findings.first_bad.witness import BadElement, bad_element_of
from analyzer.reading.model import Op, own_frame
from analyzer.reading.saved import saved_array
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from analyzer.words import contents, form, number, op_at, place
from recorder.rules.facts import Cause
from recorder.tracefile.schema import Kind, OpFlag


def describe(flow: Flow, carrier: Carrier, *, in_depth: bool = False) -> Source:
    op = carrier.op
    assert op is not None
    step, kind = flow.step_of(op), KIND_NAMES[carrier.kind]
    if carrier.output is None or carrier.origin in (Origin.LITERAL, Origin.EXPECTED, Origin.LOST):
        cause = _unmade_cause(flow.run.trace(op.rank), step, carrier)
        is_input = cause.slug == "bad-input" or cause.slug.startswith("broken-")
        evidence = [f"{lineage.describe(carrier.value)} holds {contents(carrier.value)}"]
        evidence[0] += f", {form(carrier.value)}" if carrier.value.name else ""
        evidence = evidence if carrier.value.summary else []
        op = replace(op, phase="input") if is_input else op
    else:
        element = bad_element_of(step, carrier)
        cause = _computed_cause(flow, step, carrier, element)
        evidence = _witness_lines(element)
        if in_depth:
            advice = _advice(flow, carrier, element, cause)
            cause = cause._replace(remedy=advice.remedy)
            evidence += filter(None, (*advice.evidence, _line_about_turn(carrier)))
        else:
            cause = cause._replace(remedy=final(Advice(), flow.writers[op.rank], op, cause).remedy)
    evidence += regions.rerun_lines(step, op, cause)
    return Source(op, kind, carrier.value, cause.slug, cause.explanation, cause.remedy, tuple(evidence))


def describe_innocent(flow: Flow, carrier: Carrier) -> Source:
    """What did no harm is not called broken, and needs no remedy."""
    source = replace(describe(flow, carrier), remedy=None)
    if carrier.origin is Origin.OUTSIDE:
        return replace(source, cause="outside", explanation=f"{source.kind} from outside the recording")
    return source


def _in_words(kind: int) -> str:
    return "a large value" if kind == LARGE else KIND_NAMES[kind]


def _unmade_cause(trace: Trace, step: Step, carrier: Carrier) -> Cause:
    kind = _in_words(carrier.kind)
    if carrier.origin is Origin.EXPECTED:
        return Cause("expected", f"{kind} inside `recorder.expected()`")
    if carrier.origin is Origin.LITERAL and _stands_for_negative_determinant(step, carrier):
        remedy = "use `torch.linalg.slogdet` for the log of its magnitude, or keep the matrix positive definite"
        return Cause("log-of-negative", "log of a negative determinant", remedy)
    if carrier.origin is Origin.LITERAL and carrier.op and (setting := broken_setting(step, carrier.op)):
        return setting
    if carrier.origin is Origin.LITERAL:
        remedy = "look at the Python number that this line passes in: it was not computed by a recorded op"
        return Cause("literal", f"{kind} given as a Python number", remedy)
    if carrier.origin is Origin.UNWRITTEN:
        return Cause(
            "uninitialised", "memory from `empty` is read before it is written", "fill all of it first, or use `zeros`"
        )
    if carrier.missing_ranks:
        ranks = ", ".join(map(str, carrier.missing_ranks))
        return Cause(
            "missing-rank",
            f"it arrived through a collective, and rank {ranks} is not in the traces",
            "pass the files of every rank",
        )
    return _outside_cause(trace, step, carrier)


def _outside_cause(trace: Trace, step: Step, carrier: Carrier) -> Cause:
    kind, value = _in_words(carrier.kind), carrier.value
    holder, reader = lineage.holder(step, value), carrier.op
    role = holder and holder.role.name.lower()
    is_copied = reader and reader.outputs and reader.operator.facts.copies and carrier.origin is Origin.OUTSIDE
    if reader and is_copied and not holder and (loaded := lineage.holder(step, reader.outputs[0])):
        role, remedy = loaded.role.name.lower(), "check the checkpoint, or whatever else this line copies from"
        return Cause(f"broken-{role}", f"the {role} `{loaded.name}` was loaded with {kind} in it", remedy)
    follows_a_gap = not trace.has_step(step.number - 1) and step.number > trace.options.get("first_step", 0)
    if carrier.origin is Origin.LOST or (role and follows_a_gap):
        remedy = 'record the earlier steps too: raise `keep_last`, widen the step window, or use `on_bad="raise"`'
        explanation = f"{lineage.describe(value)} went bad in a step that was not kept"
        for birth in births_behind(step, value, is_nan=carrier.kind == NAN)[:1]:
            op, line = trace.texts.operator(birth["operator"]), own_frame(trace.texts.stack(birth["stack"]))
            explanation += f": step {birth['step']}" + (f", in `{op.short_name}` at {place(line)}" if line else "")
        return Cause("not-recorded", explanation, remedy)
    if role and value.version == 0:
        remedy = "check the checkpoint or initialisation that it came from, or start recording earlier"
        return Cause(f"broken-{role}", f"the {role} {lineage.describe(value)} was already broken", remedy)
    if value.version and value.flags & value.flags.OUTSIDE:
        remedy = "look for a write through NumPy, or by an extension's kernel"
        return Cause("bad-input", f"{lineage.describe(value)} was changed by something other than a torch op", remedy)
    if carrier.op and carrier.op.node == "AccumulateGrad":
        remedy = "clear the gradients with `zero_grad()` first, or start recording earlier"
        return Cause("bad-input", f"the gradient held {kind} before this backward pass", remedy)
    if carrier.op and carrier.op.operator.facts.lifts:
        remedy = "check that data, and the Python or NumPy code that computed it, which is not recorded"
        return Cause("bad-input", f"this line builds a tensor from Python or NumPy data that holds {kind}", remedy)
    return Cause(
        "bad-input",
        f"{lineage.describe(value)} came in with {kind}",
        "check the data and its preprocessing, and drop or fill such values",
    )


def _stands_for_negative_determinant(step: Step, carrier: Carrier) -> bool:
    """`logdet` is `slogdet`, and then a constant nan wherever the sign is -1."""
    op = carrier.op
    if op is None or carrier.kind != NAN or op.operator.key != "aten.scalar_tensor":
        return False
    same_call = (each for each in map(step.op, range(max(op.index - 6, 0), op.index)) if each.stack == op.stack)
    return any(each.operator.facts.kernel == "determinant" for each in same_call)


def _computed_cause(flow: Flow, step: Step, carrier: Carrier, element: BadElement) -> Cause:
    op = element.op
    is_region = op.name == "compiled.region"
    if (
        not is_region
        and carrier.origin is None
        and all(each.kind == carrier.kind or carrier.kind != NAN for each in carrier.upstream)
    ):
        what = "a large constant" if carrier.kind == LARGE else "an intended inf or nan"
        return Cause(
            "intended-inf-in-loss",
            f"{what} is summed into the loss or a gradient",
            "leave the masked elements out here, or check that no target points at one",
        )
    if hidden := regions.hidden_cause(step, op):
        return hidden
    cause = cause_of(element)
    if cause.slug == "unknown" and op.operator.facts.attends and _has_masked_row(step, op):
        return fully_masked_row()
    if cause.slug in ("zero-over-zero", "empty-mean") and _has_no_targets(flow.writers[op.rank], element):
        remedy = "skip a batch that has no labels, and check why it has none, as when truncation cuts them all off"
        return Cause("empty-mean", "every label in this batch is ignored, so the mean is over no elements", remedy)
    operand = element.values.get(cause.zero or "") if cause.slug != "zero-times-inf" else None
    if operand and (lost := lineage.lost_epsilon(flow.writers[op.rank], operand)):
        explanation = f"{cause.explanation}: the epsilon {number(lost[1])} rounds to 0 in {lost[0].outputs[0].dtype}"
        return Cause(
            "epsilon-rounds-to-zero", explanation, "use an epsilon of 1e-4 or more, or compute this in float32"
        )
    if op.node is None or op.flags & OpFlag.OWN_STACK:
        return cause
    first = _first_origin(carrier) if carrier.origin is None else None
    is_from_mask = first is not None and first.origin is not Origin.COMPUTED
    return gradients.backward_cause(flow.run.trace(op.rank), op, cause, is_from_mask=is_from_mask)


def _has_no_targets(writers: Writers, element: BadElement) -> bool:
    """Also for a loss that is summed first, and then divided by the count of labels."""
    write = writers.last(element.values["self"]) if "self" in element.values else None
    loss = write.op if write and not element.facts.picks_targets else element.op
    if not loss.operator.facts.picks_targets or loss.outputs[0].layout.numel > 1:
        return False
    weight = loss.outputs[-1].summary
    return weight is not None and weight.max == 0 and loss.inputs[0].layout.numel > 0


def _has_masked_row(step: Step, op: Op) -> bool:
    masks = (saved_array(step, value) for value in op.inputs if value.kinds == Kind.NEG_INF or value.dtype == "bool")
    hidden = (mask if mask.dtype == bool else np.isneginf(mask) for mask in masks if mask is not None and mask.ndim)
    return any(rows.all(axis=-1).any() for rows in hidden)


def _formula(element: BadElement) -> str | None:
    numbers = [number(each) for each in element.numbers.values()]
    if not numbers or not element.values.keys() <= element.numbers.keys():
        return None
    symbol = element.facts.symbol if len(numbers) == 2 else None
    if symbol and (alpha := element.op.arguments.get("alpha", 1)) != 1:
        numbers[1] = f"{number(float(alpha))} * {numbers[1]}"
    return f" {symbol} ".join(numbers) if symbol else f"{element.family}({', '.join(numbers)})"


def _witness_lines(element: BadElement) -> list[str]:
    result, summary = element.result, element.result.summary
    if summary is None:
        return []
    spread = form(result)
    if element.kind != LARGE:
        spread = f"{summary.count(Kind(element.kind)):,} of {result.layout.numel:,} elements, {spread}"
    at = f"at {list(element.index)}" if element.index else ""
    if formula := _formula(element):
        return [f"{at}{': ' * bool(at)}{formula}; {spread}"]
    operands = [
        f"{f'`{value.name}`' if value.name else name}: {form(value)}, {contents(value)}"
        for name, value in element.values.items()
    ]
    return [f"{at}{'; ' * bool(at)}{spread}", *(f"operand {operand}" for operand in operands[:5])]


def _advice(flow: Flow, carrier: Carrier, element: BadElement, cause: Cause) -> Advice:
    """Where the forward op had gone bad already, the advice is on that."""
    op = element.op
    trace, writers = flow.run.trace(op.rank), flow.writers[op.rank]
    if cause.slug == "empty-mean" and _has_no_targets(writers, element):
        return Advice(cause.remedy)
    if op.node is None or op.flags & OpFlag.OWN_STACK or not (hidden := gradients.flattened(trace, op)):
        return advise(Birth(trace, writers, element, cause), carrier.output)
    forward, end = hidden
    output, made = next(pair for pair in enumerate(forward.outputs) if pair[1].kinds)
    kind = next(iter(each_kind(made.kinds)))
    first = bad_element_of(flow.step_of(forward), Carrier(forward, made, kind, output, origin=Origin.COMPUTED))
    advice = advise(Birth(trace, writers, first, cause_of(first)), output)
    line = f"the forward `{_formula(first) or first.family}` gave {KIND_NAMES[kind]}"
    return advice._replace(evidence=(f"{line}, which {op_at(end)} hid from the loss", *advice.evidence))


def _line_about_turn(carrier: Carrier) -> str | None:
    if carrier.origin is not None or (first := _first_origin(carrier)) is None or first.op is None:
        return None
    verb = "came from outside, into" if first.origin is Origin.OUTSIDE else "was made in"
    return f"the {_in_words(first.kind).removeprefix('a ')} {verb} {op_at(first.op)}"


def _first_origin(carrier: Carrier) -> Carrier | None:
    seen = {carrier}
    while carrier.origin is None and (unseen := [each for each in carrier.upstream if each not in seen]):
        seen.add(carrier := unseen[0])
    return carrier if carrier.origin else None
