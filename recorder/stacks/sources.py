"""Turns Python frames into the trace's frames, and keeps the source that they point into."""

import json
import linecache
import os
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from recorder.stacks.cells import cell_of, place
from recorder.stacks.graphs import RERUNS, Line, is_rewritten, traced_lines
from recorder.tracefile.strings import Strings, to_json

_MAX_FILE_CHARACTERS = 1 << 20
_MAX_LINE_CHARACTERS = 500
_LINES_AROUND = 3
_MAX_STACKS = 100_000
_TORCH = os.path.dirname(torch.__file__) + os.sep
_RECORDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMMAND = os.path.join(os.path.dirname(os.path.dirname(_RECORDER)), "nananalyze", "")
_STANDARD_LIBRARY = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
_GENERATED_BY_TORCH = ("<eval_with_key>", "torchinductor_", "<compiled graph>")

WriteNote = Callable[[str, dict[str, Any], bytes], None]


@cache
def origin_of(file: str) -> str:
    """Whose code a file is: "user", "library", "torch", "stdlib" or "recorder"."""
    if file.startswith((_RECORDER, _COMMAND)):
        return "recorder"
    if file.startswith(_TORCH) or any(mark in file for mark in _GENERATED_BY_TORCH):
        return "torch"
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return "library"
    if file.startswith((*_STANDARD_LIBRARY, "<frozen ")):
        return "stdlib"
    is_launcher = os.path.dirname(file) == sysconfig.get_path("scripts")
    return "library" if is_launcher else "user"


def within_torch(file: str) -> str:
    """`optim/adam.py`, or "" for a file outside torch."""
    return file[len(_TORCH) :].replace(os.sep, "/") if file.startswith(_TORCH) else ""


class Sources:
    def __init__(self, strings: Strings, write_note: WriteNote, keep_source: bool) -> None:
        self._strings = strings
        self._write_note = write_note
        self._keep_source = keep_source
        self._lines: dict[str, list[str]] = {}
        self._whole_files: set[str] = set()
        self._frame_ids: dict[Line, int] = {}
        self._lines_of_stacks: dict[int, tuple[int, int]] = {}

    def stack_id(self, frames: list[tuple[FrameType, int]]) -> int:
        """`frames` are outermost first, each with its line."""
        shown = [(line, frame) for line, frame in _lines_of(frames) if origin_of(line.file) != "recorder"]
        shown = shown[_running_cell([line for line, _ in shown]) :]
        ids = [self._frame_id(line, frame) for line, frame in shown]
        stack = self._strings.id_of(to_json(ids))
        if stack not in self._lines_of_stacks:
            if len(self._lines_of_stacks) > _MAX_STACKS:
                self._lines_of_stacks.clear()
            origins = [origin_of(line.file) for line, _ in shown]
            innermost = [_last(ids, origins, wanted) for wanted in (("user", "library"), ("user",))]
            self._lines_of_stacks[stack] = (innermost[0], innermost[1] or innermost[0])
        return stack

    def stack_id_of(self, running: list[FrameType]) -> int:
        """`running` are innermost first."""
        return self.stack_id([(frame, frame.f_lineno) for frame in reversed(running)])

    def line_of(self, stack: int) -> int:
        """The id of the stack's innermost frame outside torch, or 0."""
        return self._lines_of_stacks.get(stack, (0, 0))[0]

    def place_of(self, stack: int) -> str:
        """`train.py:12`: the user's own line in the stack."""
        frame = self._strings.text_of(self._lines_of_stacks.get(stack, (0, 0))[1])
        file, line = json.loads(frame)[:2] if frame else ("an unknown file", 0)
        return place(file, line)

    def _frame_id(self, key: Line, frame: FrameType | None) -> int:
        file, line, function = key
        if key not in self._frame_ids:
            lines = self._read(file, frame.f_globals if frame else {}) if self._keep_source else []
            text = lines[line - 1].strip()[:_MAX_LINE_CHARACTERS] if 0 < line <= len(lines) else ""
            if text:
                self._keep(file, lines, line)
            name = function.rpartition("<locals>.")[2]
            cell = [] if (number := cell_of(file)) is None else [number]
            self._frame_ids[key] = self._strings.id_of(to_json([file, line, name, text, origin_of(file), *cell]))
        return self._frame_ids[key]

    def _read(self, file: str, module_globals: dict[str, Any]) -> list[str]:
        if file not in self._lines:
            self._lines[file] = _read_lines(file, module_globals)
        return self._lines[file]

    def _keep(self, file: str, lines: list[str], line: int) -> None:
        if file in self._whole_files:
            return
        first, last = max(line - _LINES_AROUND, 1), line + _LINES_AROUND
        if origin_of(file) == "user" and sum(map(len, lines)) <= _MAX_FILE_CHARACTERS:
            self._whole_files.add(file)
            first, last = 1, len(lines)
        text = "".join(lines[first - 1 : last]).removesuffix("\n")[:_MAX_FILE_CHARACTERS]
        cell = {} if (number := cell_of(file)) is None else {"cell": number}
        self._write_note("source", {"file": file, "first_line": first, **cell}, text.encode("utf-8", "replace"))


def _lines_of(frames: list[tuple[FrameType, int]]) -> Iterator[tuple[Line, FrameType | None]]:
    """Where a graph knows the user's lines, they take the place of the frames that Dynamo has rewritten."""
    traced = [traced_lines(frame, number or 0) for frame, number in frames]
    has_own_lines = any(traced) or any(frame.f_code in RERUNS for frame, _ in frames)
    for (frame, number), lines in zip(frames, traced, strict=True):
        code = frame.f_code
        if lines:
            yield from ((line, None) for line in lines)
        elif not (has_own_lines and is_rewritten(code)):
            yield Line(code.co_filename, number or 0, getattr(code, "co_qualname", code.co_name)), frame


def _running_cell(lines: list[Line]) -> int:
    """Where the top level of a notebook's cell is in a stack, or 0. What lies outside it is the kernel's."""
    tops = (at for at, line in enumerate(lines) if line.function == "<module>" and cell_of(line.file) is not None)
    return max(tops, default=0)


def _last(ids: list[int], origins: list[str], wanted: tuple[str, ...]) -> int:
    return next((each for each, origin in zip(ids[::-1], origins[::-1], strict=True) if origin in wanted), 0)


def _read_lines(file: str, module_globals: dict[str, Any]) -> list[str]:
    try:
        linecache.checkcache(file)
        lines = linecache.getlines(file, module_globals)
    except (SyntaxError, ValueError):  # an encoding that Python cannot read
        lines = []
    try:  # Python imports a file whose comments are not in its encoding, but linecache does not read it
        return lines or Path(file).read_text("utf-8", "replace").splitlines(keepends=True)
    except (OSError, ValueError):  # code with no file
        return []
