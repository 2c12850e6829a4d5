"""`diff` in the terminal and as JSON."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from rich.text import Text

from analyzer.findings.diff.answer import Change, Contrast, Diff, Parting
from analyzer.reading.model import Frame, Op, TensorArgument, TorchArgument, Value
from analyzer.render.json_output import dumps, op_json, value_json
from analyzer.render.terminal import fact, gap_lines, labelled, op_source_lines, text
from analyzer.words import counted, form, number, op_at, place
from recorder.tracefile.schema import sample_positions

_Row = TypeVar("_Row")
_ROWS_SHOWN = 8
_PLACES_SHOWN = 6
_SOURCE_LINES_SHOWN = 16
_REMEDIES = {
    "input": "give both runs the same weights and batches: seed before building the model and the loader",
    "precision": "compute this line in a wider dtype, outside autocast, or in a form that keeps its digits",
    "rng": "seed both runs alike, and look for code that draws numbers in only one",
    "kernel": "try `torch.use_deterministic_algorithms(True)`, and look for writes to its inputs from outside torch",
}


def to_json(diff: Diff) -> str:
    answer = {
        "verdict": diff.verdict,
        "first": _parting_json(diff.first),
        "first_bitwise": _parting_json(diff.first_bitwise),
        **{key: getattr(diff, key) for key in ("steps", "paired", "unpaired", "remarks", "paths", "ranks", "replicas")},
        **{key: [asdict(row) for row in getattr(diff, key)] for key in ("by_module", "by_step", "setup", "source")},
    }
    return dumps(answer, ops=diff.ops, gaps=diff.gaps)


def _parting_json(parting: Parting | None) -> dict[str, Any] | None:
    if parting is None:
        return None
    return {
        **{key: getattr(parting, key) for key in ("step", "phase", "reason", "rank", "explanation", "evidence")},
        "a": parting.a and op_json(parting.a),
        "b": parting.b and op_json(parting.b),
        "arguments": [{"name": one.name, "a": _plain(one.a), "b": _plain(one.b)} for one in parting.arguments],
        "rewritten": {name: [op.id for op in ops] for name, ops in zip("ab", parting.rewritten, strict=True)},
        "values": parting.values and _contrast_json(parting.values),
    }


def _contrast_json(values: Contrast) -> dict[str, Any]:
    def with_samples(value: Value | None) -> dict[str, Any] | None:
        return {**value_json(value), "samples": _samples(value)} if value else None

    return {
        **{key: getattr(values, key) for key in ("label", "distance", "allowed")},
        "a": with_samples(values.a),
        "b": with_samples(values.b),
        "elements": values.elements and asdict(values.elements),
    }


def _plain(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_plain(item) for item in argument]
    if isinstance(argument, TorchArgument):
        return argument.name
    if isinstance(argument, TensorArgument):
        return "a tensor"
    return str(argument) if isinstance(argument, complex) else argument


def _samples(value: Value) -> tuple[float, ...]:
    return value.summary.samples if value.summary and value.ordered and value.layout.numel else ()


def to_lines(diff: Diff, *, show_all: bool = False) -> Iterator[Text]:
    yield _headline(diff)
    if diff.first:
        yield from _parting_lines(diff.first)
    if early := diff.first_bitwise:
        where = " and ".join(dict.fromkeys(op_at(op) for op in (early.a, early.b) if op))
        yield fact(f"bits first differ in step {early.step}, {early.phase}, {where}: {early.explanation}")
    if any(diff.unpaired):
        only_a, only_b = diff.unpaired
        yield fact(f"{counted(diff.paired, 'op')} paired; {only_a:,} only in a and {only_b:,} only in b")
    if diff.verdict != "same":
        yield from _growth_lines(diff, show_all)
    yield from (labelled("set-up", _change(change)) for change in diff.setup)
    yield from _source_lines(diff, show_all)
    yield from (labelled("note", remark) for remark in diff.remarks)
    yield from gap_lines(diff.gaps)
    if diff.first:
        yield from _advice(diff, diff.first)


def _headline(diff: Diff) -> Text:
    if first := diff.first:
        rank = f" on rank {first.rank}" if diff.ranks > 1 or diff.replicas else ""
        where = f"step {first.step}{rank}" + ("" if first.phase == first.reason else f", {first.phase}")
        return labelled("different", f"in {where} ({first.reason}): {first.explanation}", "bold red")
    if diff.verdict == "inconclusive":
        found = "no difference in what could be compared" if diff.paired else "the runs could not be compared"
        return labelled("inconclusive", found, "bold yellow")
    extent = counted(diff.steps, "step") + (f" and {diff.ranks} pairs of ranks" if diff.ranks > 1 else "")
    subject = "the ranks' parameters" if diff.replicas else "the runs"
    relation = "agree bit for bit" if diff.verdict == "same" else "differ only within the tolerance for rounding"
    return labelled(diff.verdict, f"{subject} {relation}, over {extent}", "bold green")


def _parting_lines(parting: Parting) -> Iterator[Text]:
    a, b = parting.a, parting.b
    if a and b and op_source_lines(a) == op_source_lines(b) and a.name == b.name:
        yield labelled("a and b", _op_title(a) + ("" if a.id == b.id else f" and {b.id}"), "bold")
        yield from op_source_lines(a)
    elif a or b:
        for name, op in (("a", a), ("b", b)):
            yield labelled(name, _op_title(op) if op else "has no such op", "bold")
            yield from op_source_lines(op) if op else ()
    yield from (fact(_change(change)) for change in parting.arguments)
    if parting.values:
        yield from _contrast_lines(parting.values)
    yield from map(fact, parting.evidence)
    for name, ops in zip("ab", parting.rewritten, strict=True):
        if len(places := [*dict.fromkeys(place(op.location) for op in ops)]) > 1:
            listed = ", ".join(places[:_PLACES_SHOWN]) + " or later" * (len(places) > _PLACES_SHOWN)
            yield fact(f"nothing agrees from here on, so in {name} the fault may be at any of {listed}")


def _op_title(op: Op) -> str:
    return f"`{op.operator.short_name}`" + (f" in `{op.node}`" if op.node else "") + f", op {op.id}"


def _change(change: Change) -> str:
    a, b = (str(_plain(item)) for item in (change.a, change.b))
    return f"`{change.name}` is {a[:200]} in a and {b[:200]} in b"


def _distance(distance: float | None) -> str:
    if distance is None:
        return "-"
    return "unlike" if math.isinf(distance) else "<1e-20" if 0 < distance < 1e-20 else f"{distance:.2g}"


def _contrast_lines(values: Contrast) -> Iterator[Text]:
    if values.distance == 0:
        yield fact(f"{values.label} is still the same, bit for bit")
        return
    if values.distance is not None and math.isfinite(values.distance):
        bound = f"; the tolerance there is {values.allowed:.2g}" if values.allowed else ""
        yield fact(f"{values.label} differs by {_distance(values.distance)} of its rms{bound}")
    else:
        yield fact(f"{values.label}:")
    cells = _value_cells(values.a), _value_cells(values.b)
    names = [name for name in {**cells[0], **cells[1]} if any(side.get(name, "0") != "0" for side in cells)]
    yield from _table([["", "a", "b"], *([name, *(side.get(name, "-") for side in cells)] for name in names)])
    if found := values.elements:
        most = f"most at {list(found.index)}: {found.a!r} in a and {found.b!r} in b"
        yield fact(f"{found.differing:,} of {counted(found.total, 'element')} differ, {most}")


def _value_cells(value: Value | None) -> dict[str, str]:
    if value is None or value.summary is None:
        return {"tensor": f"{form(value)}, not measured" if value else "None"}
    summary = value.summary
    counts = {"nan": summary.nan, "inf": summary.pos_inf, "-inf": summary.neg_inf, "zeros": summary.zero}
    cells = {"tensor": form(value), **{name: f"{count:,}" for name, count in counts.items()}}
    if value.layout.numel == 1:
        return {**cells, "value": f"{summary.samples[0]:.9g}"}
    cells |= {name: number(getattr(summary, name)) for name in ("min", "max", "mean", "rms")}
    for position, sample in zip(sample_positions(value.layout.numel), _samples(value), strict=False):
        cells[f"at {_index(position, value.shape)}"] = number(sample)
    return cells


def _index(position: int, shape: tuple[int, ...]) -> list[int]:
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _table(rows: list[list[str]]) -> Iterator[Text]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield text(f"     {line}".rstrip(), "dim" if row is rows[0] else "")


def _spaced(rows: Sequence[_Row], show_all: bool) -> Sequence[_Row]:
    """The first rows, then a few spread over the rest."""
    if show_all or len(rows) <= _ROWS_SHOWN:
        return rows
    head, rest = _ROWS_SHOWN // 2 - 1, _ROWS_SHOWN // 2 + 1
    return [*rows[:head], *(rows[head + (len(rows) - 1 - head) * share // (rest - 1)] for share in range(rest))]


def _shown(shown: Sequence[_Row], rows: Sequence[_Row]) -> str:
    return f" ({len(shown)} of {len(rows):,}; --all lists them)" if len(shown) < len(rows) else ""


def _growth_lines(diff: Diff, show_all: bool) -> Iterator[Text]:
    if len(diff.by_module) > 1:
        modules = _spaced(diff.by_module, show_all)
        yield labelled("growth", f"through step {modules[0].step}{_shown(modules, diff.by_module)}")
        rows = [[row.phase, row.module or "-", _distance(row.distance)] for row in modules]
        yield from _table([["phase", "module", "distance"], *rows])
    apart = [index for index, row in enumerate(diff.by_step) if row.loss or row.gradients or row.parameters]
    if apart:
        later = diff.by_step[apart[0] :]
        steps = _spaced(later, show_all)
        yield labelled("growth", f"over the steps{_shown(steps, later)}")
        rows = [[str(row.step), *map(_distance, (row.loss, row.gradients, row.parameters))] for row in steps]
        yield from _table([["step", "loss", "gradients", "parameters"], *rows])


def _source_lines(diff: Diff, show_all: bool) -> Iterator[Text]:
    lines = []
    for change in diff.source:
        frame = Frame(change.file_a, change.line_a, "", "", cell=change.cell_a)
        other = replace(frame, file=change.file_b, line=change.line_b, cell=change.cell_b)
        lines.append(labelled("source", f"{place(frame)} in a, {place(other)} in b"))
        lines += [text(f"   - {line}", "red") for line in change.removed]
        lines += [text(f"   + {line}", "green") for line in change.added]
    yield from lines if show_all else lines[:_SOURCE_LINES_SHOWN]
    if not show_all and len(lines) > _SOURCE_LINES_SHOWN:
        yield text("   ... --all lists the other changed lines", "dim")


def _advice(diff: Diff, first: Parting) -> Iterator[Text]:
    values = [value for value in (first.values.a, first.values.b) if value] if first.values else []
    if first.reason == "kernel" and len({value.dtype for value in values}) > 1:
        yield labelled("help", "compute this line in the wider dtype")
    elif first.remedy:
        yield labelled("help", first.remedy)
    elif first.a and "collective" in first.a.operator.traits:
        yield labelled("help", "compare all ranks of both runs, to find the one that sent it")
    elif first.reason in _REMEDIES and not diff.replicas:
        yield labelled("help", _REMEDIES[first.reason])
    if op := first.b or first.a:
        yield labelled("next", f"nananalyze show {shlex.quote(diff.paths[op is first.b])} {op.id}")
