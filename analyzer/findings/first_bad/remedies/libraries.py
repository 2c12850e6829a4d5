"""The user cannot edit a library's line, so advice on one becomes advice on what they pass to it."""

import re

from analyzer.dataflow.writers import Write, Writers
from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.masks import read_places
from analyzer.reading.model import Frame, Op, only_passes_on
from recorder.rules.facts import Cause

_PLUMBING = re.compile(r"(^|\.)_\w*$|wrap|decorat|^inner$|<")
_KEEP_INF_OUT = "keep inf out of its inputs and settings, and check that no mask hides a whole row"
_KEEP_IN_RANGE = "check that its inputs and settings are in the range that it expects"
_WIDER = "run it in bfloat16 or float32, or scale its inputs down"
_BY_CAUSE = {
    "epsilon-rounds-to-zero": "an `eps` of 1e-4 or more, or tensors in float32",
    "cast-overflow": _WIDER,
    "overflow": "find why its inputs are this large: check the learning rate and the scale of the data",
    "empty-mean": "skip a batch in which nothing is selected",
    "too-few-elements": "drop batches this small (`drop_last=True`)",
    "infinite-slope": "keep its inputs off the point where they are equal or 0",
    "where-trap": "replace the masked elements of its inputs with harmless numbers first",
    **dict.fromkeys(("zero-times-inf", "inf-minus-inf", "inf-over-inf", "inf-in-product"), _KEEP_INF_OUT),
    **dict.fromkeys(
        ("zero-over-zero", "division-by-zero", "log-of-zero"), "find the input or setting that is 0 or empty here"
    ),
}


def remedy_inside(writers: Writers, op: Op, cause: Cause) -> str | None:
    """None if the op is the user's to change."""
    frames = _library_frames(op)
    if not frames or not _is_composed(writers, op, frames):
        return None
    is_narrow = any(value.dtype == "float16" or value.dtype.startswith("float8") for value in op.outputs)
    what = _WIDER if cause.slug == "overflow" and is_narrow else _BY_CAUSE.get(cause.slug, _KEEP_IN_RANGE)
    is_update = op.phase == "optimizer" and any(frame.function.rpartition(".")[2] == "step" for frame in frames)
    called = "the optimizer" if is_update else f"`{_called_name(frames)}`"  # AdamW's `step` is Adam's
    return f"this op is inside {called}, so change what you pass to it: {what}"


def _library_frames(op: Op) -> list[Frame]:
    """Those below the user's last line, outermost first."""
    last = max((place for place, frame in enumerate(op.stack) if frame.origin == "user"), default=-1)
    frames = op.stack[last + 1 :]
    return [each for each in frames if each.origin in ("library", "torch") and not only_passes_on(each)]


def _is_composed(writers: Writers, op: Op, frames: list[Frame]) -> bool:
    """Unlike `F.softmax` or `nn.Linear`, which hand the user's own tensors to one op."""
    if any(frame.origin == "library" for frame in frames):
        return True
    makers: list[Write | None] = [lineage.unmoved(writers, op.inputs[place]).maker for place in read_places(op)]
    inner = (maker.op for maker in makers if maker and maker.op.node is None and maker.op.location == op.location)
    return any(_library_frames(each)[:1] == frames[:1] and each.module == op.module for each in inner)


def _called_name(frames: list[Frame]) -> str:
    """The first that is no decorator's wrapper, and no plumbing of `nn.Module`."""
    names = (re.sub(r"\.(__init__|forward)$", "", frame.function) for frame in frames)
    public = (name for name in names if not _PLUMBING.search(name))
    return next(public, frames[-1].function)
