"""Short plain-text forms of numbers, places and values, shared by findings and their renderings."""

import re

from analyzer.reading.model import Frame, Op, Value

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a trace with its control characters spelled out, so that it cannot act on a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float) -> str:
    text = f"{value:.5g}"
    if float(text) in (1.0, -1.0) and float(text) != value:
        text = f"{value:.9g}"  # just past 1 is what breaks acos
    return text + ".0" if text.lstrip("-").isdigit() else text


def share(fraction: float) -> str:
    """`100%`, `11.2%`, `0.35%`, `<0.01%`"""
    return f"{100 * fraction:.2f}".rstrip("0").rstrip(".") + "%" if fraction >= 1e-4 else "<0.01%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def place(frame: Frame | None) -> str:
    """`model.py:88` or `cell 7, line 5`. Library files keep their path inside the package."""
    if frame is None:
        return "an unknown line"
    if frame.cell is not None:
        return f"cell {frame.cell}, line {frame.line}"
    path = frame.file.replace("\\", "/")
    inside_package = re.split(r"(?:site|dist)-packages/", path)
    return f"{inside_package[-1] if len(inside_package) > 1 else path.rpartition('/')[2]}:{frame.line}"


def op_at(op: Op) -> str:
    """`aten.exp` at model.py:86"""
    name = op.operator.short_name if op.flags & op.flags.OWN_STACK else op.node or op.operator.short_name
    inside = f" in `{op.module}`" if op.module and op.library_location else ""  # one line may call a whole model
    return f"`{name}`{inside} at {place(op.location)}"


def form(value: Value) -> str:
    """`float16 [512, 128]`"""
    return f"{value.dtype} {list(value.shape)}"


def contents(value: Value) -> str:
    """`3 nan, -1.5 to 2.0`"""
    summary = value.summary
    if summary is None:
        return "not measured"
    counts = (("nan", summary.nan), ("inf", summary.pos_inf), ("-inf", summary.neg_inf))
    parts = [f"{count:,} {name}" for name, count in counts if count]
    show = number if "float" in value.dtype or "complex" in value.dtype else "{:.0f}".format
    if summary.min == summary.max:
        parts.append(show(summary.min))
    elif summary.min < summary.max:
        parts.append(f"{show(summary.min)} to {show(summary.max)}")
    return ", ".join(parts) or "empty"
