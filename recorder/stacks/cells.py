"""IPython's cells, whose code has a made-up file name such as `3073696235.py`."""

import os
import re
import sys

_NUMBER_IN_LABEL = re.compile(r"In ?\[(\d+)\]")
_NUMBER_IN_NAME = re.compile(r"ipython-input-(\d+)-")  # before IPython 8, as on Colab


def cell_of(file: str) -> int | None:
    """The count in the cell's `In [7]`, or None for a real file."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell is None or (shell := get_shell()) is None:
        return None
    label = getattr(shell.compile, "format_code_name", lambda _: None)(file)
    match = _NUMBER_IN_LABEL.search(label[1]) if label else _NUMBER_IN_NAME.search(file)
    return int(match[1]) if match else None


def place(file: str, line: int) -> str:
    """`train.py:12` or `cell 7, line 5`"""
    cell = cell_of(file)
    return f"{os.path.basename(file)}:{line}" if cell is None else f"cell {cell}, line {line}"
