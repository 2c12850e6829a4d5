"""The lines that a graph's comments name. A graph from the cache has those of whichever program first compiled it."""

import linecache
import re
import sys
from functools import cached_property

from recorder.stacks.graphs import Line
from recorder.stacks.sources import origin_of
from recorder.stacks.variables import program_frames

_COMMENT = re.compile(r"\s*# (?:Annotation: .*? )?(?:File: (.*?):(\d+) in (\S+), code: ?(.*)|No stacktrace found.*)")


class Lines:
    def __init__(self) -> None:
        self._found: dict[tuple[Line, str], Line | None] = {}

    def of_text(self, text: str) -> list[Line | None]:
        """For each line of a graph's text, counted from 1: the program's line that it came from."""
        lines: list[Line | None] = [None]
        for row in text.splitlines():
            if (comment := _COMMENT.fullmatch(row)) and comment[1]:
                key = Line(comment[1], int(comment[2]), comment[3]), comment[4].strip()
                lines.append(self._found[key] if key in self._found else self._found.setdefault(key, self._today(*key)))
            else:
                lines.append(None if comment else lines[-1])
        return lines

    def _today(self, then: Line, code: str) -> Line | None:
        """None rather than a guess."""
        is_loaded = then.file in self._files
        if is_loaded and _text_of(then) == code:
            return then
        files = [then.file] if is_loaded else [file for file in self._files if origin_of(file) == "user"]
        lines = (
            Line(file, number + 1, then.function) for file in files for number in range(len(linecache.getlines(file)))
        )
        found = [line for line in lines if _text_of(line) == code]
        for preferred in (_is_in_its_function, lambda line: line.number == then.number):
            found = list(filter(preferred, found)) if len(found) > 1 else found
        return found[0] if len(found) == 1 and code else None

    @cached_property
    def _files(self) -> set[str]:
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        files = {*modules, *(frame.f_code.co_filename for frame in program_frames())}
        return {file for file in files if isinstance(file, str) and not file.endswith((".so", ".pyd"))}


def _text_of(line: Line) -> str:
    return linecache.getline(line.file, line.number).strip()


def _is_in_its_function(line: Line) -> bool:
    definitions = (re.match(r"\s*def (\w+)", text) for text in reversed(linecache.getlines(line.file)[: line.number]))
    return next((found[1] for found in definitions if found), None) == line.function
