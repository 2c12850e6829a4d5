"""Shares one of our import names with a project that has a module of that name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import ModuleType


class SharedName:
    def __init__(self, name: str = "recorder") -> None:
        self._name = name
        self._own: dict[str, ModuleType] = {}  # while the program has the name

    def give_way(self, *, is_taken: bool = False) -> None:
        """Call once the program's path is set. `is_taken` says that it has already imported a module of the name."""
        theirs = PathFinder.find_spec(self._name)
        if is_taken or (theirs is not None and theirs.origin not in (None, sys.modules[self._name].__file__)):
            self._own = _take_modules(self._name)
            self._leave_what_is_free()

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        """For imports of our own."""
        if not self._own:
            yield
            return
        theirs = {
            name: module for name, module in _take_modules(self._name).items() if module is not self._own.get(name)
        }
        sys.modules.update(self._own)
        try:
            yield
        finally:
            self._own = _take_modules(self._name)
            self._leave_what_is_free()
            sys.modules.update(theirs)

    def _leave_what_is_free(self) -> None:
        """Dynamo and our late imports look modules up by name, so those stay whose names the project does not use."""
        theirs = PathFinder.find_spec(self._name)
        folders = list(theirs.submodule_search_locations or ()) if theirs else []
        for name, module in self._own.items():
            if name != self._name and PathFinder.find_spec(name.split(".")[1], folders) is None:
                sys.modules[name] = module


def _take_modules(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
