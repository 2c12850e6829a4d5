"""Starts from each harm, walks back, and names the earliest source."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from analyzer.findings.first_bad import coverage, data
from analyzer.findings.first_bad.answer import FirstBad, Meeting, Source
from analyzer.findings.first_bad.blame import Blame, path_from
from analyzer.findings.first_bad.flow import Carrier, Flow
from analyzer.findings.first_bad.harmless import Harmless, site_of
from analyzer.findings.first_bad.harms import Harms, Suspect
from analyzer.findings.first_bad.reach import Case, is_the_source_itself, onward_lines
from analyzer.findings.first_bad.scan import stretches
from analyzer.findings.first_bad.sources import describe, describe_innocent
from analyzer.reading.model import Value
from analyzer.reading.relatives import relatives
from analyzer.reading.run import Run
from analyzer.reading.trace import NO_OPS, Progress
from recorder.rules.harm import lower_scale_is_left
from recorder.tracefile.schema import Role

# After the first harm, later ones are followed for this long: one of them may have an earlier source.
_LATER_CARRIERS = 2000
_LATER_STEPS = 32
_SCALE_DEPENDENT = (
    "overflow",
    "cast-overflow",
    "precision",
    "unknown",
    "compiled-region",
    "compiled-only",
    "foreign-kernel",
)
_UPDATED = (Role.PARAMETER, Role.STATE)  # a state is named like "exp_avg of head.weight"
_MAX_OTHERS = 50
_MAX_NOTICED = 200

MeetingTest = Callable[[Meeting], bool]


class _Search:
    def __init__(self, run: Run, above: float | None, progress: Progress | None) -> None:
        self.flow = Flow(run, above)
        self.harmless = Harmless(self.flow)
        self.cases: list[Case] = []
        self.skipped_steps: set[int] = set()
        self.noticed: dict[Carrier, Meeting] = {}
        self.gaps: dict[str, str] = {}
        self._blame = Blame(self.flow)
        self._progress = progress
        self._first_bad_step = 1 << 62
        self._carriers_allowed = 0
        self._ops_scanned = 0

    def scan(self, rank: int) -> None:
        trace = self.flow.run.trace(rank)
        harms = Harms(trace, self.flow.above)
        for stretch in stretches(trace, self.flow.above):
            is_done = False
            for suspects in harms.by_step(stretch):
                if is_done := self._has_seen_enough(suspects[0].harm.step):
                    break
                self._follow_step(harms, suspects)
            self.harmless.collect(rank, stretch, self._first_bad_step)
            self.gaps = coverage.unmeasured(trace, stretch) | self.gaps
            self._ops_scanned += stretch.op_count
            if self._progress:
                self._progress(self._ops_scanned, self.flow.run.op_count)
            if is_done:
                break
        self.skipped_steps |= harms.skipped_steps
        for each in harms.noticed[:_MAX_NOTICED]:
            self._notice(each.meeting, each.value, rank)

    def _notice(self, meeting: Meeting, value: Value | None, rank: int) -> None:
        ends = self.flow.trace_back({value: rank})[value] if value else []
        self._blame.forget()
        for source in self._blame.sources_of(ends):
            self.noticed.setdefault(source, meeting)

    def _has_seen_enough(self, step: int) -> bool:
        is_spent = len(self.flow.carriers) > self._carriers_allowed or step > self._first_bad_step + _LATER_STEPS
        return step > self._first_bad_step and is_spent

    def _follow_step(self, harms: Harms, suspects: list[Suspect]) -> None:
        """A parameter that took a bad gradient, and its optimizer state, can lead to no earlier source."""
        known = len(self.cases)
        self._follow(harms, [suspect for suspect in suspects if suspect.role not in _UPDATED])
        gradients = {case.suspect.harm.name for case in self.cases[known:] if case.suspect.role is Role.GRADIENT}
        updated = [suspect for suspect in suspects if suspect.role in _UPDATED]
        self._follow(harms, [each for each in updated if each.harm.name.rpartition(" of ")[2] not in gradients])

    def _follow(self, harms: Harms, suspects: list[Suspect]) -> None:
        harmed = {suspect.harm.value: suspect.harm.rank for suspect in suspects if suspect.harm.value}
        ends = self.flow.trace_back(harmed)
        self._blame.forget()
        for suspect in suspects:
            own_ends = ends[suspect.harm.value] if suspect.harm.value else []
            culprits = self._blame.for_harm(suspect, own_ends)
            if suspect.in_skipped_step or (suspect.last_scale is not None and lower_scale_is_left(suspect.last_scale)):
                culprits = {culprit for culprit in culprits if not self._lower_scale_may_cure(culprit)}
            if not culprits and own_ends:
                harms.excuse(suspect)
                if suspect.harm.met:  # element by element, it turns out to have been intended
                    self._notice(suspect.harm.met, suspect.harm.value, suspect.harm.rank)
                continue
            self.cases.append(Case(suspect, own_ends, culprits))
            if suspect.harm.step <= self._first_bad_step:
                self._first_bad_step = suspect.harm.step
                self._carriers_allowed = len(self.flow.carriers) + _LATER_CARRIERS

    def _lower_scale_may_cure(self, culprit: Carrier) -> bool:
        op = culprit.op
        is_scaled = op is not None and (op.phase != "forward" or bool(op.flags & op.flags.SCALES_LOSS))
        return is_scaled and describe(self.flow, culprit).cause in _SCALE_DEPENDENT


def first_bad(
    run: Run, above: float | None = None, progress: Progress | None = None, blames: MeetingTest | None = None
) -> FirstBad:
    """With `above`, finite magnitudes over it count as bad too. A run that went over its own limit has stored it.

    If harm was met in a way that `blames` picks, the answer is about that harm alone, even where other harm is earlier.
    """
    answer = _first_bad(run, above, progress, blames)
    if answer.verdict == "bad":
        return answer
    gaps = tuple(gap for path, other in relatives(run) for gap in _gaps_from(path.name, other, above))
    return replace(answer, verdict="inconclusive", gaps=(*answer.gaps, *gaps)) if gaps else answer


def _gaps_from(name: str, relative: Run | None, above: float | None) -> list[str]:
    """A run is clean only if the rest of its program is."""
    if relative is None:
        return [f"the program also spawned ranks whose traces, {name}, are missing or from another run"]
    found = _first_bad(relative, above, None)
    if found.verdict == "bad":
        return [f"another part of the program went bad: run `nananalyze first-bad` on {name}"]
    return [f"{name}: {gap}" for gap in found.gaps if not gap.endswith(NO_OPS)]


def _first_bad(run: Run, above: float | None, progress: Progress | None, blames: MeetingTest | None = None) -> FirstBad:
    limits = (note.facts["above"] for trace in run.traces.values() for note in trace.notes("limit"))
    above = above or next(limits, None)
    search = _Search(run, above, progress)
    for rank in run.traces:
        search.scan(rank)
    cases = sorted(search.cases, key=lambda case: (case.suspect.harm.step, case.suspect.position))
    culprits = sorted({culprit for case in cases for culprit in case.culprits if culprit.op}, key=_earliest_first)
    gaps, unseen = (*coverage.run_gaps(run), *dict.fromkeys(search.gaps.values())), coverage.unseen_steps(run.trace())
    answer = FirstBad(
        verdict="inconclusive" if gaps else "clean",
        culprit=None,
        harm=None,
        path=(),
        others=(),
        harmless=search.harmless.sources(culprits, list(search.noticed)),
        remarks=(
            *coverage.run_remarks(run, search.skipped_steps, has_culprit=bool(culprits)),
            *coverage.remarks(run.trace(), unseen, is_bad=bool(cases)),
        ),
        steps=run.trace().step_count,
        ops=run.op_count,
        gaps=gaps,
        world_size=run.world_size,
        noticed=_noticed(search, culprits),
        unseen=unseen,
        above=above,
    )
    unreproduced = coverage.first_unreproduced(run)
    if blames and (picked := [case for case in cases if case.suspect.harm.met and blames(case.suspect.harm.met)]):
        cases, culprits = picked, [each for each in culprits if any(each in case.culprits for case in picked)]
    if culprits:
        found = _with_culprit(answer, search.flow, cases, culprits)
        # What a later step finds in its inputs may be what the step that could not be replayed has left.
        if not (unreproduced and found.culprit and unreproduced.step < found.culprit.op.step):
            return found
    if unreproduced and (culprits or not cases or unreproduced.step < cases[0].suspect.harm.step):
        return replace(
            answer,
            verdict="bad",
            harm=unreproduced,
            data=data.data_of_watched(run.trace(unreproduced.rank), unreproduced),
        )
    if cases:
        remark = "no recorded op made or read it: it was like that before the recording, or Python code computed it"
        return replace(answer, verdict="bad", harm=cases[0].suspect.harm, remarks=(remark, *answer.remarks))
    return replace(answer, remarks=(*coverage.watch_remarks(run), *answer.remarks))


def _noticed(search: _Search, culprits: list[Carrier]) -> tuple[Source, ...]:
    """One for each line. What is harm too is left to the rest of the answer."""
    found: dict[object, Source] = {}
    harmful = {site_of(culprit.op) for culprit in culprits if culprit.op}
    for carrier, meeting in search.noticed.items():
        op = carrier.op
        if op and (line := (op.name, op.location, op.library_location)) not in found and site_of(op) not in harmful:
            source = describe_innocent(search.flow, carrier)
            found[line] = replace(source, met=meeting, repeats=search.harmless.repeats(op))
    return tuple(found.values())


def _earliest_first(carrier: Carrier) -> tuple[object, ...]:
    return (carrier.order, -1 if carrier.output is None else carrier.output, carrier.kind)


def _with_culprit(answer: FirstBad, flow: Flow, cases: list[Case], culprits: list[Carrier]) -> FirstBad:
    first = culprits[0]
    own_cases = [case for case in cases if first in case.culprits]
    own_cases = [case for case in own_cases if not is_the_source_itself(case, first)] or own_cases
    own_cases.sort(key=_most_telling_first)
    path = path_from(first, own_cases[0].ends)
    ops = tuple(op for op, _ in groupby(carrier.op for carrier in path if carrier.op))
    source = describe(flow, first, in_depth=True)
    evidence = onward_lines(flow, path, own_cases, source, len(ops) - 1)
    by_site = {site_of(culprit.op): culprit for culprit in reversed(culprits) if culprit.op}
    others = sorted(
        (culprit for culprit in by_site.values() if _is_another(culprit, first)), key=lambda culprit: culprit.order
    )
    return replace(
        answer,
        verdict="bad",
        culprit=replace(source, evidence=(*source.evidence, *evidence)),
        harm=own_cases[0].suspect.harm,
        data=data.data_of(flow.run.trace(source.op.rank), own_cases[0].suspect.harm, path),
        path=(source.op, *ops[1:]),
        others=tuple(describe(flow, culprit) for culprit in others[:_MAX_OTHERS]),
        gaps=(*answer.gaps, source.explanation) if source.cause == "not-recorded" else answer.gaps,
    )


def _most_telling_first(case: Case) -> tuple[int, int]:
    """Within a step: harm to training, then an exception, a loss that was not trained on, and an output."""
    harm = case.suspect.harm
    return harm.step, 0 if harm.met is None else 1 if harm.role == "exception" else 2 if harm.role == "loss" else 3


def _is_another(culprit: Carrier, first: Carrier) -> bool:
    """The backward of the culprit's own line is the same fault again."""
    op, first_op = culprit.op, first.op
    return culprit is not first and not (op and first_op and op.node and op.stack == first_op.stack)
