"""What `%load_ext` installs. torch loads with the first recorded cell, after any variables that the notebook sets."""

import inspect
from pathlib import Path
from typing import Any

from nananalyze.names import own_names


def register(shell: Any) -> None:
    written: set[Path] = set()

    def nananalyze(line: str, body: str) -> None:
        """Records the cell, and says which line made a harmful inf or nan.

            %%nananalyze [--watch] [-o run.h5] [--all] [--stack]

        The flags are those of `nananalyze run`, with --all and --stack of `nananalyze first-bad`.
        The trace is nananalyze.h5 unless -o names another.
        """
        if {"-h", "--help"} & set(line.split()):
            print(inspect.getdoc(nananalyze))
            return
        with own_names():
            from nananalyze.magic import CellMagic

        CellMagic(shell, written).run(line, body)

    shell.register_magic_function(nananalyze, "cell")
