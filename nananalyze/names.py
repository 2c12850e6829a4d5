"""Loads our `recorder` and `analyzer` into a program that is already running, and may have modules of those names."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from nananalyze import _import_own

if TYPE_CHECKING:
    from recorder.launch.names import SharedName

_PACKAGES = ("recorder", "analyzer")


@contextmanager
def own_names() -> Iterator[None]:
    """In the block the two names are ours. Outside it they are the project's, if it has them."""
    with ExitStack() as taken:
        for name in _shared_names():
            taken.enter_context(name.taken_back())
        yield


@cache
def _shared_names() -> "list[SharedName]":
    theirs = {name: module for package in _PACKAGES for name, module in _take_theirs(package).items()}
    for package in _PACKAGES:
        _import_own(package)
    from recorder.launch.names import SharedName

    names = [SharedName(package) for package in _PACKAGES]
    for name, package in zip(names, _PACKAGES, strict=True):
        name.give_way(is_taken=package in theirs)
    sys.modules.update(theirs)
    return names


def _take_theirs(package: str) -> dict[str, ModuleType]:
    file = getattr(sys.modules.get(package), "__file__", None)
    if file and Path(file).resolve().parents[1] == Path(__file__).resolve().parents[1]:
        return {}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
