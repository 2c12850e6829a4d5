"""What an answer says of the run as a whole: how it ended, and which steps and values it has not seen."""

from typing import Any

import numpy as np

from analyzer.findings.first_bad.answer import Harm
from analyzer.findings.first_bad.scan import Stretch
from analyzer.reading.model import Value
from analyzer.reading.run import Run
from analyzer.reading.trace import NO_OPS, Trace
from analyzer.words import counted, form
from recorder.tracefile.schema import Role, ValueFlag

_RANGES_SHOWN = 4
_OTHER_RANK = "other-rank"
_MAX_MESSAGE = 160
_MUST_BE_MEASURED = {Role.ROOT: "the loss", Role.RESULT: "the result `{}`", Role.GRADIENT: "the gradient of `{}`"}
_TRACED_KINDS = ("FakeTensor", "FunctionalTensor")
_STAGES = ("validate", "test", "predict", "evaluate")

Ranges = tuple[tuple[int, int], ...]


def unseen_steps(trace: Trace) -> Ranges:
    """The first and last of each stretch of steps that ran and is not in the trace."""
    options = trace.options
    if not (options.get("window") or options.get("every", 1) > 1 or _drops_steps(trace)):
        return ()  # a gap in the numbers is then the trainer's own
    first = options.get("first_step", 0)
    stop = next((note.facts["stop"] for note in trace.notes("extent")), 0)
    edges = np.array(
        [first - 1, *trace.step_numbers, max(stop, first, *(each + 1 for each in trace.step_numbers[-1:]))]
    )
    return tuple((int(edges[at]) + 1, int(edges[at + 1]) - 1) for at in np.flatnonzero(np.diff(edges) > 1))


def _drops_steps(trace: Trace) -> bool:
    return trace.options.get("keep_last") is not None or trace.options.get("max_bytes") is not None


def remarks(trace: Trace, unseen: Ranges, *, is_bad: bool) -> list[str]:
    options, found = trace.options, []
    if unseen and not trace.notes("history"):
        shown = [f"{first}" if first == last else f"{first} to {last}" for first, last in unseen[:_RANGES_SHOWN]]
        more = sum(last - first + 1 for first, last in unseen[_RANGES_SHOWN:])
        steps = "step " if unseen[0][0] == unseen[-1][1] else "steps "
        steps += ", ".join(shown) + (f" and {more:,} more" if more else "")
        if options.get("window") or options.get("every", 1) > 1:
            found.append(f"{steps} went unseen: only those that `window` and `every` name are recorded")
        else:
            found.append(f"checked during the run, but not kept in the trace: {steps}")
    found += [f"a later stage has its own trace: {name}" for name in _later_stages(trace)]
    if is_bad:
        return found
    found += [note.facts["message"] for note in trace.notes("unseen")]
    if trace.file.format == 1:
        found.append("a trace of format 1 does not show whether the program tested, printed or raised over a nan")
    return found


def run_gaps(run: Run) -> list[str]:
    """A watched run, or one rank of it, may well have no op in its trace."""
    return [gap for gap in run.gaps if not (gap.endswith(NO_OPS) and _run_notes(run, "history"))]


def first_unreproduced(run: Run) -> Harm | None:
    """The harm of a watched step that no replay shows. Among ranks, one with a bad loss is nearer to its source."""
    notes = sorted(
        _run_notes(run, "unreproduced"),
        key=lambda each: (each[1]["step"], each[1]["cause"] == _OTHER_RANK, each[1]["role"] != "loss"),
    )
    return next((Harm(facts["role"], facts["name"], facts["step"], rank, None) for rank, facts in notes), None)


def watch_remarks(run: Run) -> list[str]:
    watched = [step for note in run.trace().notes("history") for step in note.facts["steps"]]
    if not watched:
        return []
    remark = f"`watch` checked every step up to {max(watched)} and found none bad"
    remark += ", so it recorded none" * (not run.op_count)
    is_taped = run.trace().options.get("watch")
    return [remark + ("" if is_taped else "; it does not see what runs between its calls")]


def _run_notes(run: Run, kind: str) -> list[tuple[int, dict[str, Any]]]:
    return [(trace.rank, note.facts) for trace in run.traces.values() for note in trace.notes(kind)]


def run_remarks(run: Run, skipped_steps: set[int], *, has_culprit: bool) -> tuple[str, ...]:
    notes = (*_run_notes(run, "unreproduced"), *_run_notes(run, "reenacted"))
    remarks = [facts["message"] for _, facts in notes if not (has_culprit and facts.get("cause") == _OTHER_RANK)]
    if skipped_steps:
        remarks.append(
            f"the gradient scaler skipped {counted(len(skipped_steps), 'step')} with inf or nan in scaled values"
        )
    raised = (trace.exception for trace in run.traces.values())
    for each in (each for each in raised if each and each["type"] != "BadStep"):
        first_line = each["message"].partition("\n")[0]
        is_cut = len(first_line) > _MAX_MESSAGE or first_line != each["message"]
        remarks.append(f"step {each['step']} raised {each['type']}: {first_line[:_MAX_MESSAGE]}{' ...' * is_cut}")
    return tuple(dict.fromkeys(remark.removesuffix(": ") for remark in remarks))


def _later_stages(trace: Trace) -> list[str]:
    """A trainer's callback leaves the trace of `fit` alone, and records a test or a prediction beside it."""
    paths = (trace.path.with_stem(f"{trace.path.stem}.{stage}") for stage in _STAGES)
    return [path.name for path in paths if path.exists() and path.stat().st_mtime >= trace.path.stat().st_mtime]


def unmeasured(trace: Trace, stretch: Stretch) -> dict[str, str]:
    """A gap for each role in which a value could hold inf or nan unseen, by that role."""
    gaps: dict[str, str] = {}
    for number, row in stretch.unmeasured_marks(tuple(_MUST_BE_MEASURED)):
        mark = trace.step(number).mark(row)
        value, what = mark.value, _MUST_BE_MEASURED[mark.role]
        if value is None or value.flags & ValueFlag.PENDING or _has_no_numbers(value):
            continue
        if what not in gaps and ("float" in value.dtype or "complex" in value.dtype):
            subject = "the loss" if mark.name == "loss" else what.format(mark.name) if mark.name else "a gradient"
            kind = "" if value.layout.kind == "dense" else f"{value.layout.kind} of "
            gaps[what] = f"{subject} could not be measured in step {number}: it is a {kind}{form(value)}"
    return gaps


def _has_no_numbers(value: Value) -> bool:
    """As while the compiler traces a backward pass."""
    return value.layout.device == "meta" or value.layout.kind in _TRACED_KINDS
