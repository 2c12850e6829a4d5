"""Compares runs: rank by rank, or the ranks of one run with each other."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analyzer.errors import AnalysisError
from analyzer.findings.diff.answer import Diff, Parting
from analyzer.findings.diff.replicas import compare_replicas
from analyzer.findings.diff.setup import setup_changes, source_changes
from analyzer.findings.diff.tolerance import Tolerance
from analyzer.findings.diff.traces import TraceComparison
from analyzer.reading.run import Run
from analyzer.reading.trace import Trace

_SEVERITY = ("different", "inconclusive", "close", "same")


def diff(
    a: Run,
    b: Run | None = None,
    *,
    steps: tuple[int, int] | None = None,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    rank: int | None = None,
) -> Diff:
    """Find the first op where two runs part by more than rounding explains.

    `steps` names a step of each run to start from. `exact` lets no bit differ; `rtol` and `atol` replace the derived
    tolerance. `rank` compares only that rank. Without `b`, the ranks of `a` are compared with its lowest.
    """
    if exact and (rtol is not None or atol is not None):
        raise AnalysisError("--exact allows no difference, so it cannot be combined with --rtol or --atol")
    if not all(0 <= bound < float("inf") for bound in (rtol or 0, atol or 0)):
        raise AnalysisError("--rtol and --atol must be finite and not negative")
    tolerance = Tolerance(rtol, atol)
    pairs, gaps = _pair_ranks(a, b, rank)
    with np.errstate(all="ignore"):  # summaries of a run that blew up are near the limits of float64
        answers = [
            compare_replicas(ours, theirs, tolerance, steps)
            if _are_replicas(ours, theirs)
            else TraceComparison(ours, theirs, tolerance, exact).run(steps)
            for ours, theirs in pairs
        ]
    return _combined(pairs, answers, gaps)


def _are_replicas(a: Trace, b: Trace) -> bool:
    return a.rank != b.rank and a.file.header.get("run_id") == b.file.header.get("run_id")


def _pair_ranks(a: Run, b: Run | None, rank: int | None) -> tuple[list[tuple[Trace, Trace]], list[str]]:
    if b is None:
        lowest, *others = a.traces.values()
        others = others if rank is None else [trace for trace in others if trace is a.trace(rank)]
        if not others:
            raise AnalysisError(f"nothing to compare {lowest.path} with: name a second run, or a run of several ranks")
        return [(lowest, other) for other in others], list(a.gaps)
    if rank is not None:
        ours, theirs = (run.trace(rank if run.world_size > 1 else None) for run in (a, b))
    elif len(a.traces) == len(b.traces) == 1:
        ours, theirs = a.trace(), b.trace()  # the user chose these files, so the other ranks are not missed
    else:
        gaps = _labelled(a.gaps, b.gaps)
        if a.world_size != b.world_size:
            gaps.append(f"the runs have {a.world_size} and {b.world_size} ranks, so some were not compared")
        common = sorted(a.traces.keys() & b.traces.keys())
        if not common:
            raise AnalysisError("the runs have no rank in common; name one file of each")
        return [(a.traces[number], b.traces[number]) for number in common], gaps
    return [(ours, theirs)], _labelled(ours.gaps, theirs.gaps)


def _labelled(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    return [*(f"a: {gap}" for gap in ours), *(f"b: {gap}" for gap in theirs)]


def _moment(parting: Parting | None) -> tuple[int, bool, int]:
    """A fault on one rank reaches the others through a collective, so one seen there is the later."""
    op = parting and (parting.a or parting.b)
    if not (parting and op):
        return parting.step if parting else 0, False, 0
    return parting.step, "collective" in op.operator.traits, op.index


def _combined(pairs: list[tuple[Trace, Trace]], answers: list[Diff], gaps: list[str]) -> Diff:
    def urgency(index: int) -> tuple[int, tuple[int, bool, int]]:
        answer = answers[index]
        return _SEVERITY.index(answer.verdict), _moment(answer.first or answer.first_bitwise)

    chosen = min(range(len(answers)), key=urgency)
    answer, (a, b) = answers[chosen], pairs[chosen]
    gaps = list(dict.fromkeys([*gaps, *(gap for one in answers for gap in one.gaps)]))
    remarks = answer.remarks
    if len(answers) > 1 and answer.first:
        ranks = [str(one.first.rank) for one in answers if one.first and _moment(one.first) == _moment(answer.first)]
        remarks += (f"ranks that part at this point: {', '.join(ranks)}",)
    return replace(
        answer,
        verdict="inconclusive" if gaps and not answer.first else answer.verdict,
        ops=sum(one.ops for one in answers),
        gaps=tuple(gaps),
        setup=setup_changes(a, b),
        source=source_changes(a, b) if answer.paired or answer.first or answer.replicas else (),
        remarks=remarks,
        paths=(str(a.path), str(b.path)),
        ranks=len(answers),
    )
