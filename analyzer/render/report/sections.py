"""The report's gradient flow and comparison."""

from collections import Counter

from analyzer.findings.diff.answer import Diff, Parting
from analyzer.findings.grads.answer import Grads, Reason
from analyzer.findings.report import Report
from analyzer.render.report.blocks import Block, Budget, figure, line_of, paragraph, row, source, table
from analyzer.render.report.charts import chart
from analyzer.words import contents, counted, form, op_at

_NAMES_LISTED = 3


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
