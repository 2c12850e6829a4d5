"""Says whether an inf or a nan is behind a test's failure. That one did harm in the test is not enough."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from analyzer.findings.first_bad import FirstBad, first_bad
from analyzer.findings.first_bad.answer import Meeting, Source
from analyzer.reading.run import Run
from analyzer.render.first_bad import headline, to_lines
from analyzer.words import op_at, printable
from nananalyze.pytest_plugin.comparisons import held_by_both_sides
from nananalyze.pytest_plugin.folder import TraceFolder
from nananalyze.pytest_plugin.recording import Failure, Recording
from nananalyze.pytest_plugin.summary import Note
from recorder.paths import first_bad_command
from recorder.rules.harm import ENDINGS, How

_NOT_BLAMED = "no inf or nan is seen to have caused this failure"
_UNSURE = "which may or may not be why the test failed"


def explain(recording: Recording, folder: TraceFolder, test_id: str) -> Note | None:
    """Keeps the trace, unless it holds nothing."""
    if recording.tests_own_trace is not None:
        command = first_bad_command(Path(folder.shown(recording.tests_own_trace)))
        return Note(f"not examined: the test started a recorder of its own\nnext: {command}")
    if recording.fault is not None:
        raise recording.fault
    with np.errstate(all="ignore"), Run([recording.path]) as run:
        finding = first_bad(run, blames=partial(_is_at_failure, recording.failures))
        doubt = _doubt(finding, recording.failures, run)
    if not finding.ops and finding.verdict != "bad":
        return None
    trace = folder.keep(recording.path, test_id)
    if finding.harm is None:
        noticed = [each for each in finding.noticed if each.met and _is_at_failure(recording.failures, each.met)]
        lines = _without_harm(finding, noticed, trace)
    elif doubt == _NOT_BLAMED:
        aside = _mention(finding.culprit) if finding.culprit else headline(finding)
        lines = [doubt, f"note: the test also met {aside}", f"next: {first_bad_command(Path(trace))}"]
    else:
        lines = [*filter(None, [doubt]), *_in_full(finding, trace)]
    return Note("\n".join(map(printable, lines)), trace)


def _doubt(finding: FirstBad, failures: list[Failure], run: Run) -> str | None:
    """What to say first, unless the failure plainly followed from the harm."""
    harm = finding.harm
    if harm is None or harm.met is None:
        return f"training went bad, {_UNSURE}"
    if not _is_at_failure(failures, harm.met):
        return _NOT_BLAMED
    shared = held_by_both_sides(run.trace(harm.rank), harm.met.step, lambda line: any(f.is_at(line) for f in failures))
    if shared:
        return f"both sides of the comparison hold nan, {_UNSURE}" if "nan" in shared else _NOT_BLAMED
    if finding.culprit and harm.met.how != How.REFUSED and _may_be_meant(finding.culprit):
        return f"the failing line read an inf that is no overflow, {_UNSURE}"
    return None


def _may_be_meant(source: Source) -> bool:
    return source.kind != "nan" and source.op.phase in ("forward", "input") and "overflow" not in source.cause


def _is_at_failure(failures: Iterable[Failure], met: Meeting) -> bool:
    """pytest itself prints the operands of a failed `assert`, whatever it was about."""
    how = How(met.how)
    return how is not How.PRINTED and any(
        failure.is_at(met.location) and (how in ENDINGS or failure.may_be_over_numbers) for failure in failures
    )


def _in_full(finding: FirstBad, trace: str) -> list[str]:
    """Less the remark on the exception, which pytest has just shown."""
    remarks = tuple(remark for remark in finding.remarks if not re.match(r"step \d+ raised ", remark))
    lines = [line.plain for line in to_lines(replace(finding, remarks=remarks), shlex.quote(trace))]
    return lines if finding.culprit else [*lines, f"trace: {trace}"]


def _without_harm(finding: FirstBad, noticed: list[Source], trace: str) -> list[str]:
    if noticed:
        lines = [f"the failing line read {_mention(each)}" for each in noticed]
    else:
        lines = ["cannot tell whether an inf or nan caused this failure" if finding.gaps else _NOT_BLAMED]
    return [*lines, *(f"gap: {gap}" for gap in finding.gaps), f"trace: {trace}"]


def _mention(source: Source) -> str:
    return f"{source.kind} from {op_at(source.op)}: {source.explanation}"
