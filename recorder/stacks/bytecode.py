"""Reads the running code for what no op shows: constants that a line passes in, and what led to a `raise`.

It goes by instructions and values, so neither comments nor the choice of names can change what it finds.
"""

import dis
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from recorder.stacks.frames import locals_of
from recorder.stacks.stand_ins import position_of

_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_LOADS_OF_GLOBALS = ("LOAD_NAME", "LOAD_GLOBAL")
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_BRANCHES = ("POP_JUMP", "JUMP_IF")
_PYTESTS_VARIABLE = "@py_"  # every `assert` that it has rewritten uses the same ones
_WELL_KNOWN = (math.inf, math.nan, np.inf, np.nan)


class _Instruction(NamedTuple):
    offset: int
    line: int
    name: str
    argument: Any


@lru_cache(256)
def _instructions(code: CodeType) -> list[_Instruction]:
    lines = {offset: line or 0 for start, stop, line in code.co_lines() for offset in range(start, stop, 2)}
    return [
        _Instruction(each.offset, lines[each.offset], each.opname, each.argval) for each in dis.get_instructions(code)
    ]


def _up_to(code: CodeType, offset: int) -> list[_Instruction]:
    """The instruction at `offset`, then the earlier ones."""
    return [each for each in _instructions(code) if each.offset <= offset][::-1]


def _names(instructions: Sequence[_Instruction], kinds: tuple[str, ...]) -> Iterator[str]:
    for each in instructions:
        if any(kind in each.name for kind in kinds):  # Python 3.13 fuses two into one
            yield from each.argument if isinstance(each.argument, tuple) else [each.argument]


def _on_line(code: CodeType, line: int) -> list[_Instruction]:
    return [each for each in _instructions(code) if each.line == line]


def _scope(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_builtins, **frame.f_globals, **locals_of(frame)}


@lru_cache(4096)
def _running_call(code: CodeType, offset: int) -> list[_Instruction]:
    earlier = _up_to(code, offset)
    return list(takewhile(lambda each: each.line >= earlier[0].line, earlier))[::-1]


def constants_passed(frame: FrameType) -> Iterator[float]:
    """The infs and nans that the frame's running line spells as constants, such as `float("nan")` or `torch.inf`."""
    scope = _scope(frame)
    loaded: Any = None  # by the instruction before
    for each in _running_call(*position_of(frame)):
        found: list[Any] = []
        if each.name == "LOAD_CONST" and loaded is float and isinstance(each.argument, str):
            with suppress(ValueError):
                found = [float(each.argument)]
        elif each.name == "LOAD_CONST":
            found = list(each.argument) if isinstance(each.argument, tuple) else [each.argument]
        elif each.name == "LOAD_ATTR" and type(loaded) is ModuleType:
            found = [vars(loaded).get(each.argument)]
        elif variables := [scope.get(name, 0.0) for name in _names([each], _LOADS)]:
            loaded = variables[-1]
            if each.name in _LOADS_OF_GLOBALS and any(loaded is known for known in _WELL_KNOWN):
                yield loaded
            continue
        loaded = loaded if each.name == "PUSH_NULL" else None
        yield from (number for number in found if type(number) is float and not math.isfinite(number))


def guarding_line(code: CodeType, offset: int) -> int | None:
    """The line of the innermost `if` or `assert` whose branch holds the instruction."""
    branches = (each for each in _up_to(code, offset) if each.name.startswith(_BRANCHES))
    return next((each.line for each in branches if each.argument > offset), None)


def is_raise(code: CodeType, offset: int) -> bool:
    return any(each.name == "RAISE_VARARGS" for each in _up_to(code, offset)[:1])


def feeds(code: CodeType, first_line: int, second_line: int) -> bool:
    """Whether the second line is the first, or reads a variable that the first sets."""
    first, second = _on_line(code, first_line), _on_line(code, second_line)
    if first_line == second_line or (first_line > second_line and _is_part_of_rewritten_assert(first, second)):
        return True
    stored = {name for name in _names(first, _STORES) if not name.startswith(_PYTESTS_VARIABLE)}
    return not stored.isdisjoint(_names(second, _LOADS))


def _is_part_of_rewritten_assert(later_line: list[_Instruction], opening_line: list[_Instruction]) -> bool:
    """pytest gives the branch of an `assert` over several lines to the first of them."""
    is_rewritten = any(name.startswith(_PYTESTS_VARIABLE) for name in _names(opening_line, _STORES))
    return is_rewritten and bool(later_line) and later_line[0].offset < opening_line[-1].offset


def reads_non_finite(frame: FrameType, line: int) -> bool:
    """Whether the line reads a variable that holds inf or nan, as a number or in a NumPy array."""
    scope = _scope(frame)
    variables = (scope.get(name) for name in _names(_on_line(frame.f_code, line), _LOADS))
    arrays = (np.asarray(each) for each in variables if issubclass(type(each), float | np.floating | np.ndarray))
    return any(array.dtype.kind in "fc" and not np.isfinite(array).all() for array in arrays)
