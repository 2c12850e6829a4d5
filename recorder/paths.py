"""Which file a recording takes, and how a message names it."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from recorder import _FIRST_FOLDER
from recorder.tracefile import files


def unused(path: Path, file_of: Callable[[Path], Path]) -> Path:
    """`run.h5`, or if another process is recording to that, `run.2.h5` and so on. `file_of` adds the rank."""
    names = (path if number == 1 else path.with_stem(f"{path.stem}.{number}") for number in count(1))
    return next(name for name in names if not files.is_in_use(file_of(name)))


def for_the_shell(path: Path) -> Path:
    """A relative path will not do if the program has changed its folder."""
    with suppress(OSError):
        if not os.path.samestat(os.stat(os.curdir), _FIRST_FOLDER):
            return path.expanduser().absolute()
    return path.expanduser()


def first_bad_command(path: Path) -> str:
    return f"nananalyze first-bad {shlex.quote(str(path))}"
