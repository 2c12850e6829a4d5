"""The body of a cell magic, run as IPython would have run the cell itself."""

import ast
import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from recorder.stacks.cells import cell_of
from recorder.stacks.variables import frames_from


class Cell:
    """Raises `SyntaxError` before any of it has run."""

    def __init__(self, shell: Any, body: str) -> None:
        self._shell = shell
        blank = body[: len(body) - len(body.lstrip())].count("\n")  # IPython drops these lines
        source = "\n" * (1 + blank) + shell.transform_cell(body)  # line 1 is the magic's
        file = shell.compile.cache(source, _running_number(shell))
        statements = shell.transform_ast(shell.compile.ast_parse(source, filename=file)).body
        shown = len(statements) - _shows_last(statements, source)
        self._codes: list[CodeType] = [shell.compile(ast.Module(statements[:shown], []), file, "exec")]
        if statements[shown:]:
            self._codes.append(shell.compile(ast.Interactive(statements[shown:]), file, "single"))

    def run(self) -> None:
        for code in self._codes:
            exec(code, self._shell.user_global_ns, self._shell.user_ns)

    def assigned(self) -> Iterator[tuple[str, object]]:
        """The variables that the cell sets, as they are now."""
        instructions = dis.get_instructions(self._codes[0])
        names = dict.fromkeys(each.argval for each in instructions if each.opname in ("STORE_NAME", "STORE_GLOBAL"))
        return ((name, self._shell.user_ns.get(name)) for name in names if not name.startswith("_"))


def _running_number(shell: Any) -> int:
    """Some versions of IPython raise their count before the cell runs, and some after."""
    frames = (frame for frame in frames_from(sys._getframe()) if frame.f_code.co_name == "<module>")
    numbers = [number for frame in frames if (number := cell_of(frame.f_code.co_filename)) is not None]
    return numbers[-1] if numbers else int(shell.execution_count)


def _shows_last(statements: list[ast.stmt], source: str) -> bool:
    if not statements or not isinstance(last := statements[-1], ast.Expr):
        return False
    rest = source.encode().splitlines()[(last.end_lineno or 0) - 1][last.end_col_offset :]
    return not rest.lstrip().startswith(b";")
