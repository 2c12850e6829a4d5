"""Whether an exception or an exit follows from a value that the program has just tested or read.

It is decided from the code's structure and the exception's type, never from its message.
"""

from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from recorder.stacks import bytecode
from recorder.stacks.sources import origin_of
from recorder.stacks.stand_ins import position_of
from recorder.stacks.variables import frames_from, program_frames

_OVER_NUMBERS = (ValueError, ArithmeticError, AssertionError)  # as NumPy, SciPy and `int` raise
CALLERS_OF_A_TEST = 3


class Stop(NamedTuple):
    """Where a frame was when an exception passed through it."""

    frame: FrameType
    offset: int
    line: int


class Reading(NamedTuple):
    """The lines that took an answer about a value out of torch."""

    lines: list[tuple[CodeType, int]]
    is_test: bool


def reading_in(frames: list[FrameType], *, is_test: bool) -> Reading:
    """`frames` are innermost first. A test's answer may be passed up by a helper such as `has_nan`."""
    caller = next((depth for depth, frame in enumerate(frames) if origin_of(frame.f_code.co_filename) != "torch"), 0)
    shown = frames[: caller + (CALLERS_OF_A_TEST if is_test else 1)]
    return Reading([(position_of(frame).code, frame.f_lineno) for frame in shown], is_test)


def stops_of(traceback: TracebackType | None) -> list[Stop]:
    """Outermost first, less the recorder's own, and those that Cython makes up."""
    stops = []
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        if origin_of(file) != "recorder" and not file.endswith((".pyx", ".pxd", ".pxi")):
            stops.append(Stop(traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return stops


def split_ended(frames: list[FrameType]) -> tuple[list[FrameType], list[Stop]]:
    """Those that still run, and where the others have stopped, outermost first.

    A frame that has ended still shows its last instruction. It also holds its variables, so it should be let go.
    """
    running = program_frames()
    ended = [Stop(frame, frame.f_lasti, frame.f_lineno) for frame in reversed(frames) if frame not in running]
    return [frame for frame in frames if frame in running], ended


def whole_stack(stops: list[Stop]) -> list[tuple[FrameType, int]]:
    """Outermost first, with the frames that the exception has yet to reach."""
    outer = [(frame, frame.f_lineno) for frame in frames_from(stops[0].frame.f_back)]
    return [*reversed(outer), *((stop.frame, stop.line) for stop in stops)]


def follows_from(reading: Reading, stops: list[Stop], kind: type[BaseException] | None) -> bool:
    """`kind` is None for an exception that the program has caught, of which only the `raise` is left."""
    if not stops:
        return False
    is_deliberate = kind is SystemExit or bytecode.is_raise(stops[-1].frame.f_code, stops[-1].offset)
    guards = ((stop, bytecode.guarding_line(stop.frame.f_code, stop.offset)) for stop in stops if is_deliberate)
    if any(line is not None and _uses(reading, stop.frame, line) for stop, line in guards):
        return True
    if reading.is_test:  # anomaly mode tests and raises within one call
        return kind is not None and not is_deliberate and (stops[-1].frame.f_code, stops[-1].line) == reading.lines[0]
    return (
        kind is not None
        and issubclass(kind, _OVER_NUMBERS)
        and any(_uses(reading, stop.frame, stop.line) for stop in stops)
    )


def _uses(reading: Reading, frame: FrameType, line: int) -> bool:
    if reading.is_test:
        return any(code is frame.f_code and bytecode.feeds(code, read, line) for code, read in reading.lines)
    return (frame.f_code, line) in reading.lines or bytecode.reads_non_finite(frame, line)
