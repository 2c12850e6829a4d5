"""`grads` in the terminal and as JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from analyzer.findings.grads import Grads, Layer, Parameter, Reason
from analyzer.render.json_output import dumps, frame_json
from analyzer.render.tables import bar, short, table, with_plots
from analyzer.render.terminal import fact, gap_lines, labelled, source_lines, text
from analyzer.words import counted

_NAMES_SHOWN = 4
_REASONS_SHOWN = 10
_ROWS_SHOWN = 30
_HEADINGS = {
    "none": "no gradient",
    "zero": "zero gradient",
    "non-finite": "non-finite gradient",
    "not-updated": "not updated",
}


def to_json(found: Grads) -> str:
    answer = {
        "verdict": found.verdict,
        "rank": found.rank,
        "steps": found.steps,
        "parameters": [_parameter_json(parameter) for parameter in found.parameters],
        "layers": [asdict(layer) for layer in found.layers],
        "layers_step": found.layers_step,
        "trend": found.trend,
        "remarks": found.remarks,
    }
    return dumps(answer, ops=found.ops, gaps=found.gaps)


def _parameter_json(parameter: Parameter) -> dict[str, Any]:
    reason = parameter.reason
    return {
        **asdict(parameter),
        "reason": reason and reason.slug,
        "explanation": reason and reason.explanation,
        "remedy": reason and reason.remedy,
        "library_location": frame_json(reason.library_location if reason else None),
        "location": frame_json(reason.location if reason else None),
    }


def to_lines(found: Grads, show_all: bool = False) -> Iterator[Text]:
    yield _headline(found)
    yield from _problems(found.parameters, show_all)
    yield from _parameters(found.parameters, show_all)
    yield from _layers(found, show_all)
    yield from (labelled("note", remark) for remark in found.remarks)
    yield from gap_lines(found.gaps)


def _headline(found: Grads) -> Text:
    trainable = [parameter for parameter in found.parameters if parameter.trainable]
    failing = sum(parameter.status != "ok" for parameter in trainable)
    total, steps = counted(len(trainable), "trainable tensor"), counted(found.steps, "step")
    if found.verdict == "bad":
        return text(f"{failing:,} of {total} did not learn in {steps}", "bold red")
    if found.verdict == "inconclusive":
        return text(
            f"cannot tell whether every tensor learns: {len(trainable) - failing:,} of {total} ok", "bold yellow"
        )
    moved = " and moved" if all(parameter.moved for parameter in trainable) else ""
    return text(f"{len(trainable):,} of {total} got a gradient{moved} in {steps}", "bold green")


def _problems(parameters: Sequence[Parameter], show_all: bool) -> Iterator[Text]:
    """Each cause once, with the tensors that it affects."""
    groups = defaultdict[tuple[str, Reason, bool], list[str]](list)
    for parameter in sorted(parameters, key=lambda parameter: not parameter.trainable):
        if parameter.reason and parameter.status != "frozen":
            groups[parameter.status, parameter.reason, parameter.trainable].append(parameter.name)
    shown = list(groups.items())[: None if show_all else _REASONS_SHOWN]
    for (status, reason, trainable), names in shown:
        listed = names if show_all else names[:_NAMES_SHOWN]
        more = f" and {len(names) - len(listed):,} more" if len(listed) < len(names) else ""
        yield from (Text(), labelled(_HEADINGS[status], reason.explanation, "bold red" if trainable else "bold"))
        yield from source_lines(reason.location) + source_lines(reason.library_location, arrow=":::")
        yield fact(f"affects {', '.join(f'`{name}`' for name in listed)}{more}")
        if reason.remedy:
            yield labelled("help", reason.remedy)
    if len(shown) < len(groups):
        yield from (Text(), text(f"and {counted(len(groups) - len(shown), 'other cause')} (--all lists them)"))


def _parameters(parameters: Sequence[Parameter], show_all: bool) -> Iterator[Text]:
    if not parameters:
        return
    yield Text()
    if len(parameters) > _ROWS_SHOWN and not show_all:
        counts = Counter(parameter.status for parameter in parameters)
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        yield labelled("tensors", f"{summary} (--all lists them)")
        return
    rows = [
        (
            parameter.name,
            f"{parameter.dtype} {list(parameter.shape)}",
            parameter.status,
            short(parameter.gradient_norm),
            {True: "yes", False: "no", None: "-"}[parameter.moved],
            parameter.reason.slug if parameter.reason and parameter.status != "frozen" else "",
        )
        for parameter in parameters
    ]
    styles = [{"ok": "", "frozen": "dim"}.get(parameter.status, "red") for parameter in parameters]
    yield from table(("tensor", "form", "status", "gradient norm", "moved", "reason"), rows, (3,), styles)


def _layers(found: Grads, show_all: bool) -> Iterator[Text]:
    layers = found.layers
    if len(layers) < 2:
        return
    yield from (Text(), text(f"gradient size by layer in step {found.layers_step}, first to last", "bold cyan"))
    shown = layers
    if len(layers) > _ROWS_SHOWN and not show_all:
        shown = tuple(layers[row * (len(layers) - 1) // (_ROWS_SHOWN - 1)] for row in range(_ROWS_SHOWN))
    logs = [math.log10(layer.gradient_rms) for layer in layers if 0 < layer.gradient_rms < math.inf]
    low, high = min(logs, default=0.0) - 1, max(logs, default=0.0)
    rows = [(layer.name, short(layer.gradient_rms), short(layer.weight_rms)) for layer in shown]
    header = ("layer", "gradient rms", "weight rms", "log scale")
    yield from with_plots(header, rows, (1, 2), lambda room: (_bar(layer, low, high, room) for layer in shown))
    if len(shown) < len(layers):
        yield text(f"  {len(shown)} of {len(layers):,} layers, evenly spaced (--all lists them)", "dim")
    if found.trend:
        factor = short(10 ** abs(logs[0] - logs[-1]))
        change = "shrinks" if found.trend == "vanishing" else "grows"
        yield labelled(
            found.trend, f"the gradient {change} {factor} times on its way to the first layer", "bold yellow"
        )


def _bar(layer: Layer, low: float, high: float, width: int) -> str:
    if not 0 < layer.gradient_rms < math.inf:
        return ""
    return bar((math.log10(layer.gradient_rms) - low) / (high - low), width)
