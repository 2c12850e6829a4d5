"""Where the launcher enters a process that the program has started as a rank."""

import sys
from importlib import import_module
from typing import Any

from nananalyze import _import_own

_launches: list[Any] = []


def _launcher() -> Any:
    _import_own("recorder")
    return import_module("recorder.launch.run")


def begin(plan: str) -> None:
    """In a process of `spawn`, before it imports the script."""
    _launches.append(_launcher().begin_rank(plan))


def run(*arguments: Any) -> None:
    _launches.pop().run_function(*arguments)


if __name__ == "__main__":
    _launcher().run_rank(sys.argv[1], sys.argv[2:])
