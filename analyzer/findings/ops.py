"""The op log, filtered."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from analyzer.errors import AnalysisError, unknown
from analyzer.reading.model import Frame, Op, PhaseName
from analyzer.reading.step import PHASES, Step
from analyzer.reading.trace import Trace
from analyzer.words import place
from recorder.rules import spellings

_Test = Callable[[Step], NDArray[np.bool_]]


@dataclass(frozen=True)
class OpFilter:
    """An op must pass every test that is given."""

    steps: str | None = None  # "3", or "3:5" with both ends included; either end may be left out
    phase: PhaseName | None = None
    module: str | None = None  # a glob; what is inside a matching module matches too
    op: str | None = None  # a glob for the operator or the autograd node: "div", "aten.div.Tensor", "DivBackward0"
    line: str | None = None  # "model.py:88" or "model.py", anywhere in the stack
    non_finite: bool = False  # an output holds inf or nan


@dataclass(frozen=True)
class OpLog:
    """Iterate over it while the trace is open: ops are built one at a time."""

    trace: Trace = field(repr=False)
    indices: dict[int, NDArray[np.intp]] = field(repr=False)  # by step

    def __len__(self) -> int:
        return sum(map(len, self.indices.values()))

    def __iter__(self) -> Iterator[Op]:
        for number, indices in self.indices.items():
            yield from map(self.trace.step(number).op, indices.tolist())


def ops(trace: Trace, wanted: OpFilter | None = None) -> OpLog:
    wanted = wanted or OpFilter()
    numbers, tests = _step_numbers(trace, wanted.steps), list(_tests(trace, wanted))
    indices = {}
    for step in map(trace.step, numbers):
        passed = np.ones(len(step), dtype=bool)
        for test in tests:
            passed &= test(step)
        if passed.any():
            indices[step.number] = np.flatnonzero(passed)
    return OpLog(trace, indices)


def _step_numbers(trace: Trace, given: str | None) -> list[int]:
    if given is None:
        return trace.step_numbers
    first, last = (None if end is None else trace.number_of(end) for end in _ends(str(given)))
    if first is not None and last is not None and first > last:
        raise AnalysisError(f"the range of steps `{given}` ends before it begins")
    numbers = [step for step in trace.step_numbers if (first or 0) <= step <= (step if last is None else last)]
    return numbers or [trace.step(first or last or 0).number]  # which raises, naming the nearest steps


def _ends(given: str) -> tuple[int | None, int | None]:
    with suppress(ValueError):
        return (step := spellings.whole_number(given)), step
    try:
        return spellings.ends(given)
    except ValueError:
        raise AnalysisError(f"`{given}` is neither a step, such as 3, nor a range of steps, such as 3:5") from None


def _tests(trace: Trace, wanted: OpFilter) -> Iterator[_Test]:
    if wanted.phase is not None:
        phase = PHASES.index(wanted.phase)
        yield lambda step: step.column("ops", "phase") == phase
    if wanted.module is not None:
        modules = _modules(trace, wanted.module)
        yield lambda step: np.isin(step.op_modules, modules)
    if wanted.op is not None:
        yield _named(trace, wanted.op)
    if wanted.line is not None:
        stacks = _stacks(trace, wanted.line)
        yield lambda step: np.isin(step.op_stacks, stacks)
    if wanted.non_finite:
        yield _has_non_finite_output


def _ids(trace: Trace, column: str, *tables: str) -> list[int]:
    columns = (trace.file.column(table, column, 0, trace.file.rows(table)) for table in tables)
    return sorted({string for column in columns for string in np.unique(column).tolist()})


def _matches(names: Iterable[str], pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _modules(trace: Trace, pattern: str) -> list[int]:
    names = {string: trace.texts.name(string) for string in _ids(trace, "module", "ops", "nodes")}
    known = {string: _with_parents(name) for string, name in names.items() if name}
    found = [string for string, paths in known.items() if _matches(paths, pattern)]
    if not found:
        raise unknown("module", pattern, (path for paths in known.values() for path in paths))
    return found


def _named(trace: Trace, pattern: str) -> _Test:
    operators = {string: trace.texts.operator(string) for string in _ids(trace, "operator", "ops")}
    nodes = {string: trace.texts.name(string) or "" for string in _ids(trace, "name", "nodes")}
    by_operator = [
        string
        for string, found in operators.items()
        if _matches((found.name, found.short_name, found.short_name.partition(".")[2], found.family), pattern)
    ]
    by_node = [string for string, name in nodes.items() if _matches([name], pattern)]
    if not by_operator and not by_node:
        raise unknown("op", pattern, [*(found.short_name for found in operators.values()), *nodes.values()])

    def test(step: Step) -> NDArray[np.bool_]:
        in_node = np.append(np.isin(step.column("nodes", "name"), by_node), False)[step.column("ops", "node")]
        passed: NDArray[np.bool_] = np.isin(step.column("ops", "operator"), by_operator) | in_node
        return passed

    return test


def _stacks(trace: Trace, given: str) -> list[int]:
    match = re.fullmatch(r"(.*)(?::|, line )(\d{1,18})", given)
    file, line = (match[1], int(match[2])) if match else (given, None)
    stacks = {string: trace.texts.stack(string) for string in _ids(trace, "stack", "ops", "nodes")}
    frames = {frame for stack in stacks.values() for frame in stack}
    in_file = [frame for frame in frames if _is_file(frame, file)]
    if not in_file:
        raise unknown("file", file, (re.sub(r"(:|, line )\d+$", "", place(frame)) for frame in frames))
    on_line = {frame for frame in in_file if line in (None, frame.line)}
    if not on_line:
        raise AnalysisError(f"no op ran on `{given}`; nearest: {_nearest_lines(in_file, line or 0)}")
    return [string for string, stack in stacks.items() if not on_line.isdisjoint(stack)]


def _is_file(frame: Frame, given: str) -> bool:
    path, end = (name.replace("\\", "/") for name in (frame.file, given))
    return given == f"cell {frame.cell}" or f"/{path}".endswith(f"/{end.removeprefix('./')}")


def _nearest_lines(frames: Sequence[Frame], line: int) -> str:
    ordered = sorted(frames, key=lambda frame: (abs(frame.line - line), frame.line))
    return ", ".join(list(dict.fromkeys(map(place, ordered)))[:3])


def _has_non_finite_output(step: Step) -> NDArray[np.bool_]:
    rows = step.operand_is_output & (step.value_kinds[step.column("operands", "value")] != 0)
    return np.bincount(step.operand_ops[rows], minlength=len(step)) > 0
