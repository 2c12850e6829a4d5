"""The report's finding, gradient flow and comparison."""

from collections import Counter
from collections.abc import Sequence

from analyzer.findings.diff.answer import Diff, Parting
from analyzer.findings.first_bad.answer import Source
from analyzer.findings.grads.answer import Grads, Reason
from analyzer.findings.report import Report
from analyzer.render.report.blocks import Block, Budget, figure, line_of, op_title, paragraph, row, source, table
from analyzer.render.report.timeline import chart
from analyzer.words import contents, counted, form, op_at

_NAMES_LISTED = 3


def finding(report: Report, budget: Budget) -> list[Block]:
    found, culprit = report.first_bad, report.first_bad.culprit
    blocks = [paragraph(gap, "warn", "gap") for gap in budget.first(found.gaps, 20, "gaps", "info")]
    if culprit:
        blocks += [paragraph(culprit.explanation, "lead"), *source(culprit.op, report.sources, "bad")]
        blocks += [paragraph(fact, "fact") for fact in budget.first(culprit.evidence, 20, "facts", "first-bad")]
    elif found.harm:
        what = "the loss" if found.harm.role == "loss" else f"{found.harm.role} `{found.harm.name}`"
        what = f"a value ({found.harm.met.text})" if found.harm.met else what
        blocks.append(paragraph(f"{what} went bad in step {found.harm.step}, but no source was found", "lead"))
    elif found.verdict == "clean":
        blocks.append(
            paragraph("no inf or nan reached a loss, gradient, parameter, optimizer state, buffer or output", "lead")
        )
    blocks += [paragraph(remark, "fact") for remark in budget.first(found.remarks, 20, "remarks", "first-bad")]
    if culprit and culprit.remedy:
        blocks.append(paragraph(culprit.remedy, "help", "help"))
    path = (
        row(op.id, op_title(op), line_of(op.location), op.module or "", op=budget.link(op))
        for op in budget.first(found.path, 200, "ops on the path", "first-bad --json")
    )
    blocks += table("Path from culprit to harm", ("id", "op", "line", "module"), path, closed=True)
    blocks += _sources("Other harmful sources", found.others, budget)
    blocks += _sources("Read by the program, but no harm", found.noticed, budget, closed=found.verdict == "bad")
    blocks += _sources("Harmless inf and nan", found.harmless, budget)
    return blocks


def _sources(title: str, sources: Sequence[Source], budget: Budget, *, closed: bool = True) -> list[Block]:
    rows = (
        row(made.op.id, made.kind, op_at(made.op), _why(made), op=budget.link(made.op))
        for made in budget.first(sources, 200, title.lower(), "first-bad --all")
    )
    return table(title, ("id", "kind", "op", "why"), rows, closed=closed)


def _why(made: Source) -> str:
    return made.explanation + (f"; {made.met.text}" if made.met else "")


def gradients(grads: Grads, budget: Budget) -> list[Block]:
    if not grads.parameters:
        return [paragraph("The trace holds no parameter and no named tensor.")]
    statuses = Counter(parameter.status for parameter in grads.parameters)
    tally = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    blocks = [paragraph(f"{counted(len(grads.parameters), 'tensor')}: {tally}")]
    if grads.trend:
        blocks.append(paragraph(f"gradients are {grads.trend} on their way back to the first layer", "warn", "trend"))
    blocks += [paragraph(remark, "fact") for remark in budget.first(grads.remarks, 20, "remarks on gradients", "grads")]
    by_reason: dict[tuple[str, Reason], list[str]] = {}
    for parameter in sorted(grads.parameters, key=lambda parameter: parameter.status == "frozen"):
        if parameter.reason:
            by_reason.setdefault((parameter.status, parameter.reason), []).append(parameter.name)
    reasons = budget.first(list(by_reason.items()), 200, "reasons for not learning", "grads")
    rows = (_reason_row(status, reason, names) for (status, reason), names in reasons)
    blocks += table("Not learning", ("tensors", "status", "why", "line"), rows)
    if grads.layers:
        bars = [(layer.name, layer.gradient_rms, figure(layer.gradient_rms)) for layer in grads.layers]
        title = f"Gradient rms by layer in step {grads.layers_step}, first layer on top (log scale)"
        blocks.append({"type": "bars", "title": title, "bars": budget.first(bars, 500, "layers", "grads")})
    tensors = (
        row(tensor.name, tensor.status, f"{tensor.dtype} {list(tensor.shape)}", figure(tensor.gradient_norm))
        for tensor in budget.first(grads.parameters, 1_000, "parameters and named tensors", "grads --json")
    )
    return blocks + table("Every tensor", ("name", "status", "form", "gradient norm"), tensors, closed=True)


def _reason_row(status: str, reason: Reason, names: list[str]) -> Block:
    more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    return row(
        ", ".join(names[:_NAMES_LISTED]) + more,
        status,
        "; ".join(filter(None, (reason.explanation, reason.remedy))),
        line_of(reason.location),
        style="carries" if status == "non-finite" else "",
    )


def comparison(diff: Diff, report: Report, budget: Budget) -> list[Block]:
    blocks = [paragraph(f"a is {diff.paths[0]} and b is {diff.paths[1]}", "faint")]
    blocks += [paragraph(gap, "warn", "gap") for gap in budget.first(diff.gaps, 20, "gaps of the two runs", "diff")]
    if diff.first:
        blocks += _parting(diff.first, report, budget)
    else:
        meanings = {"same": "every value is bitwise equal", "close": "rounding explains every difference"}
        blocks.append(
            paragraph(meanings.get(diff.verdict, "no difference in what could be compared"), "lead", diff.verdict)
        )
    blocks += [paragraph(remark, "fact") for remark in budget.first(diff.remarks, 20, "remarks on the runs", "diff")]
    changes = budget.first(diff.setup, 50, "differences in set-up", "diff")
    blocks += table("Set-up", ("", "a", "b"), (row(change.name, str(change.a), str(change.b)) for change in changes))
    lines = [
        row(f"{file.replace(chr(92), '/').rpartition('/')[2]}:{at}", run, text, style="code")
        for change in diff.source
        for run, file, start, texts in (
            ("a", change.file_a, change.line_a, change.removed),
            ("b", change.file_b, change.line_b, change.added),
        )
        for at, text in enumerate(texts, start)
    ]
    blocks += table("Source that differs", ("line", "run", ""), budget.first(lines, 200, "changed lines", "diff"))
    series = {name: [getattr(step, name) for step in diff.by_step] for name in ("loss", "gradients", "parameters")}
    if len(diff.by_step) > 1:
        blocks += chart("Relative distance between the runs", [step.step for step in diff.by_step], series, budget)
    bars = [
        (f"{part.module or 'no module'} ({part.phase})", part.distance, figure(part.distance))
        for part in diff.by_module
    ]
    if any(part.distance for part in diff.by_module):
        title = f"Relative distance by module, from step {diff.by_module[0].step} (log scale)"
        blocks.append({"type": "bars", "title": title, "bars": budget.first(bars, 300, "module distances", "diff")})
    return blocks


def _parting(first: Parting, report: Report, budget: Budget) -> list[Block]:
    where = f"step {first.step}, {first.phase} ({first.reason}): {first.explanation}"
    blocks = [paragraph(where, "lead", "different"), *(source(first.a, report.sources, "parts") if first.a else ())]
    blocks += [paragraph(fact, "fact") for fact in budget.first(first.evidence, 20, "facts about the runs", "diff")]
    rows = [row("op", *(op_at(op) if op else "none" for op in (first.a, first.b)), op=budget.link(first.a))]
    arguments = budget.first(first.arguments, 20, "changed arguments", "diff")
    rows += [row(change.name, str(change.a), str(change.b)) for change in arguments]
    if first.values:
        values = (first.values.a, first.values.b)
        rows.append(row(first.values.label, *(f"{form(v)}: {contents(v)}" if v else "none" for v in values)))
    return blocks + table("Where they part", ("", "a", "b"), rows)
