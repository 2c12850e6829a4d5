"""An open trace of one process."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from analyzer.errors import AnalysisError
from analyzer.reading.model import Op
from analyzer.reading.notes import Note, Notes
from analyzer.reading.step import Step
from analyzer.reading.texts import Texts
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import STEP_TABLES, StepFlag

NO_OPS = "no op was recorded"
_STEPS_IN_MEMORY = 8
Progress = Callable[[int, int], None]


class Trace:
    """Steps are read on demand and only a few stay in memory, so a trace of any length can be scanned."""

    def __init__(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        self.file = TraceFile(path, progress)
        self.path = self.file.path
        self.texts = Texts(self.file)
        self.rank = int(self.file.header.get("rank") or 0)
        self.world_size = int(self.file.header.get("world_size") or 1)
        self.step_numbers: list[int] = self.file.column("steps", "number").tolist()
        self.step_flags = self.file.column("steps", "flags")
        self._row_of_step = {number: row for row, number in enumerate(self.step_numbers)}
        # For each table, the first row of each step, and then the table's length.
        self.starts = {table: np.append(0, np.cumsum(self.file.column("steps", table))) for table in STEP_TABLES}
        self._cached_step = lru_cache(_STEPS_IN_MEMORY)(self._read_step)

    def __enter__(self) -> "Trace":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.file.close()

    @property
    def op_count(self) -> int:
        return self.file.rows("ops")

    @property
    def step_count(self) -> int:
        """How many steps it holds, not counting ops that ran after the last one."""
        return int(np.count_nonzero(self.step_flags & int(StepFlag.TAIL) == 0))

    def has_step(self, number: int) -> bool:
        return number in self._row_of_step

    def step(self, number: int) -> Step:
        if number not in self._row_of_step:
            nearest = sorted(sorted(self.step_numbers, key=lambda known: abs(known - number))[:3])
            raise AnalysisError(f"no step {number} in the trace; nearest: {', '.join(map(str, nearest)) or 'none'}")
        return self._cached_step(number)

    def number_of(self, given: int) -> int:
        """A user's step, where -1 is the last that the trace holds."""
        if given >= 0:
            return given
        numbers = self.step_numbers[: self.step_count or None]
        if -given > len(numbers):
            raise AnalysisError(f"no step {given} in the trace, which holds {len(numbers):,}")
        return numbers[given]

    def _read_step(self, number: int) -> Step:
        row = self._row_of_step[number]
        spans = {table: (int(starts[row]), int(starts[row + 1])) for table, starts in self.starts.items()}
        return Step(self.file, self.texts, self.rank, number, StepFlag(int(self.step_flags[row])), spans)

    def steps(self) -> Iterator[Step]:
        return (self.step(number) for number in self.step_numbers)

    def op(self, op_id: str) -> Op:
        """The op with this id, `STEP:INDEX`."""
        match = re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(op_id).strip())
        if not match:
            first = self.step_numbers[0] if self.step_numbers else 0
            index = op_id if str(op_id).isdigit() else 0
            raise AnalysisError(f"no op `{op_id}`: an op id is STEP:INDEX; nearest: {first}:{index}")
        step, index = self.step(int(match[1])), int(match[2])
        if index >= len(step):
            nearest = f"nearest: {step.number}:{len(step) - 1}" if len(step) else "that step has no ops"
            raise AnalysisError(f"no op `{op_id}` in the trace; {nearest}")
        return step.op(index)

    def forward_op(self, step: int, node: int | None) -> Op | None:
        """The op that made an autograd node of this step, if the trace holds it."""
        made_by = None if node is None else self.step(step).node(node).forward_op
        if made_by is None or not self.has_step(made_by[0]) or made_by[1] >= len(self.step(made_by[0])):
            return None
        return self.step(made_by[0]).op(made_by[1])

    def notes(self, kind: str) -> list[Note]:
        return self._notes.find(kind)

    @cached_property
    def _notes(self) -> Notes:
        return Notes(self.file, "run_", (0, self.file.rows("run_notes")), 0, 0)

    @cached_property
    def setup(self) -> dict[str, Any]:
        """Versions, device, seeds, flags and options."""
        return {key: fact for note in self.notes("setup") for key, fact in note.facts.items()}

    @property
    def options(self) -> dict[str, Any]:
        """What the recorder was asked to do."""
        return dict(self.setup.get("options", {}))

    @cached_property
    def exception(self) -> dict[str, Any] | None:
        """The exception that ended the recording: its type, message, step and the string id of its stack."""
        return next((note.facts for note in reversed(self.notes("exception"))), None)

    @cached_property
    def gaps(self) -> tuple[str, ...]:
        """What the trace lacks that could change an answer."""
        gaps = [*self.file.damage, *(str(note.facts["message"]) for note in self.notes("gap"))]
        cut_short = self.step_flags & int(StepFlag.COMMITTED | StepFlag.DAMAGED) == 0
        gaps += [f"step {self.step_numbers[row]} was cut short" for row in np.flatnonzero(cut_short)]
        if not self.file.closed and not gaps:
            gaps.append("the recording was not closed: it was killed or is still running, so later steps are missing")
        if not self.op_count:
            gaps.append(NO_OPS)
        return tuple(gaps)

    def source(self, file: str) -> dict[int, str]:
        """The recorded lines of a source file, by number: all of a user's file, parts of a library's."""
        lines: dict[int, str] = {}
        for note in self.notes("source"):
            if note.facts["file"] == file:
                text = note.data().decode("utf-8", "replace")
                lines.update(enumerate(text.split("\n"), note.facts["first_line"]))
        return lines
