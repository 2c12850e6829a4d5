"""Which bad marked values may be harm. Whether an inf was intended is judged later, from where it came."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from analyzer.dataflow.index import data_of, dataflow, producer
from analyzer.findings.first_bad.answer import Harm
from analyzer.findings.first_bad.backward import scales_loss
from analyzer.findings.first_bad.meetings import Encounter, encounters
from analyzer.findings.first_bad.scan import LARGE, Stretch, kinds_of
from analyzer.reading.model import Mark, Op, Value
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from recorder.rules import harm as rules
from recorder.rules.standing import Origin
from recorder.tracefile.schema import MarkFlag, OpFlag, Role

UNNAMED_LEAF = "a leaf tensor"
_ROLE_NAMES = {Role.ROOT: "loss", Role.RESULT: "loss"}


@dataclass(frozen=True)
class Suspect:
    harm: Harm
    role: Role | None  # None for what the program met outside training
    position: int
    last_scale: float | None = None  # set when a gradient scaler skips this update and every later one
    in_skipped_step: bool = False  # a loss or result, which may be computed from scaled gradients
    is_trained: bool = True
    origins: frozenset[Origin] = frozenset()  # of what made a meeting harm
    beside: frozenset[Origin] = frozenset()  # of the rest of what the value may hold

    @property
    def is_kept(self) -> bool:
        """Whether it is a place where an inf may be kept on purpose, unlike a loss or a gradient."""
        numel = self.harm.value.layout.numel if self.harm.value else 1
        return self.role is not None and not rules.must_be_finite(self.role, numel)


class Harms:
    def __init__(self, trace: Trace, above: float | None) -> None:
        self._trace = trace
        self._above = above
        self._excused: set[tuple[object, ...]] = set()
        self._recovered_at = -1
        self._final_scale: float | None = None
        self.skipped_steps: set[int] = set()
        self.noticed: list[Encounter] = []

    def excuse(self, suspect: Suspect) -> None:
        """An intended inf stays where it is kept, so it need not be traced again in each step."""
        if suspect.role is not None and suspect.is_kept and suspect.harm.value:
            self._excused.add(self._signature(suspect.role, suspect.harm.name, suspect.harm.value))

    def _signature(self, role: Role, name: str, value: Value) -> tuple[object, ...]:
        counts = value.summary and (value.summary.nan, value.summary.pos_inf, value.summary.neg_inf)
        return (role, name, kinds_of(value, self._above), None if role is Role.RESULT else counts)

    def by_step(self, stretch: Stretch) -> Iterator[list[Suspect]]:
        marks = {step: [row for _, row in rows] for step, rows in groupby(stretch.bad_marks(), lambda mark: mark[0])}
        for number in sorted({*marks, *stretch.steps_with_notes("result"), *stretch.steps_with_notes("meeting")}):
            step = self._trace.step(number)
            suspects = [suspect for row in marks.get(number, ()) if (suspect := self._judge(step, step.mark(row), row))]
            suspects += self._returned_numbers(step)
            met = list(self._met(step))
            suspects = [each for each in suspects if each.role is not Role.RESULT or self._is_loss(step, each, met)]
            if any(note.facts["skipped"] for note in step.notes("scaler")):
                suspects = [replace(each, in_skipped_step=each.role in _ROLE_NAMES) for each in suspects]
            if suspects := suspects + met:
                yield sorted(suspects, key=lambda suspect: suspect.position)

    def _met(self, step: Step) -> Iterator[Suspect]:
        for each in encounters(self._trace, step):
            if each.role is None:
                self.noticed.append(each)
            else:
                name = "loss" if each.role == "loss" else each.name or each.meeting.how
                harm = Harm(each.role, name, step.number, self._trace.rank, each.value, each.meeting)
                yield Suspect(harm, None, each.position, origins=each.origins, beside=each.beside)

    def _is_loss(self, step: Step, result: Suspect, met: list[Suspect]) -> bool:
        """Format 1 does not say whether reading a result is harm, so there each may be."""
        name, ran_backward = result.harm.name, bool((step.column("marks", "role") == Role.ROOT).any())
        is_harm_to_read = name == rules.LOSS or bool(met) or self._trace.file.format == 1
        return rules.result_may_be_loss(name, ran_backward=ran_backward) and is_harm_to_read

    def _returned_numbers(self, step: Step) -> Iterator[Suspect]:
        for note in step.notes("result"):
            number = float(note.facts["number"])
            if not np.isfinite(number) or (self._above is not None and abs(number) > self._above):
                items = (op for op in _ops_backwards(step) if op.operator.facts.gives == "number")
                value = next((op.inputs[0] for op in items if kinds_of(op.inputs[0], self._above)), None)
                yield Suspect(
                    Harm("loss", note.facts["name"], step.number, self._trace.rank, value), Role.RESULT, note.op
                )

    def _judge(self, step: Step, mark: Mark, row: int) -> Suspect | None:
        value, role = mark.value, mark.role
        kinds = kinds_of(value, self._above) if value else 0
        if value is None or not kinds or mark.flags & MarkFlag.NESTED or (role is Role.STATE and kinds == LARGE):
            return None
        if self._signature(role, mark.name, value) in self._excused:
            return None
        harm = Harm(
            _ROLE_NAMES.get(role, role.name.lower()), mark.name or UNNAMED_LEAF, step.number, self._trace.rank, value
        )
        if role is Role.GRADIENT and (self._was_mended(step, row) or self._was_scrubbed(step, value)):
            return None
        is_scaled = scales_loss(step)
        if is_scaled and role is not Role.GRADIENT and self._only_scaling_broke(step, value):
            return None  # backward starts from the scale, and never reads the scaled loss
        if not is_scaled or role is not Role.GRADIENT:
            return Suspect(harm, role, mark.position, is_trained=bool(mark.flags & MarkFlag.REQUIRES_GRAD))
        if kinds == LARGE:
            return Suspect(harm, role, mark.position) if mark.flags & MarkFlag.BEFORE_UPDATE else None
        return self._judge_scaled(Suspect(harm, role, mark.position))

    def _was_mended(self, step: Step, row: int) -> bool:
        """Whether the optimizer found this gradient good again, as after `nan_to_num_`."""
        names, values = step.column("marks", "name"), step.column("marks", "value")
        same = np.flatnonzero((names == names[row]) & (step.column("marks", "role") == Role.GRADIENT))
        for each in same[same > row].tolist():
            mark = step.mark(each)
            if mark.value is None or not kinds_of(mark.value, self._above):
                return (
                    mark.value is not None and bool(mark.flags & MarkFlag.BEFORE_UPDATE) and values[each] != values[row]
                )
        return False

    def _was_scrubbed(self, step: Step, value: Value) -> bool:
        """Whether an op such as `nan_to_num_` made it good in place. An update before that is a harm of its own."""
        flow = dataflow(step)
        sharing = flow.values_in(value.storage)
        for later in map(step.value, sharing[flow.data[sharing] > data_of(value)].tolist()):
            if later.layout == value.layout and not kinds_of(later, self._above) and (op := producer(step, later)):
                return op.operator.facts.mends
        return False

    def _only_scaling_broke(self, step: Step, value: Value) -> bool:
        op = producer(step, value)
        return op is not None and bool(op.flags & OpFlag.SCALES_LOSS) and not kinds_of(op.inputs[0], self._above)

    def _judge_scaled(self, suspect: Suspect) -> Suspect | None:
        updates = self._scaler_updates(suspect.harm.step, suspect.position)
        _, was_skipped, scale = next(updates, (0, True, np.inf))
        if not was_skipped:
            return suspect
        self.skipped_steps.add(suspect.harm.step)
        if self._recovered_at <= suspect.harm.step and self._final_scale is None:
            for number, was_skipped, scale in updates:  # noqa: B007 (the last scale is used below)
                if not was_skipped:
                    self._recovered_at = number
                    return None
            self._final_scale = scale
        return (
            None
            if self._final_scale is None
            else Suspect(suspect.harm, suspect.role, suspect.position, self._final_scale)
        )

    def _scaler_updates(self, first: int, position: int) -> Iterator[tuple[int, bool, float]]:
        numbers = self._trace.step_numbers
        for number in numbers[np.searchsorted(numbers, first) :]:
            for note in self._trace.step(number).notes("scaler"):
                if number > first or note.op >= position:
                    yield number, note.facts["skipped"], float(note.facts["scale"])


def _ops_backwards(step: Step) -> Iterator[Op]:
    return (step.op(index) for index in range(len(step) - 1, max(len(step) - 5000, -1), -1))
