"""Shares the import name `recorder` with a project that has a module of that name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import ModuleType

_NAME = "recorder"


class SharedName:
    def __init__(self) -> None:
        self._own: dict[str, ModuleType] = {}  # while the program has the name

    def give_way(self) -> None:
        """Call once the program's path is set."""
        theirs = PathFinder.find_spec(_NAME)
        if theirs is not None and theirs.origin not in (None, sys.modules[_NAME].__file__):
            self._own = _take_modules()
            self._leave_what_is_free()

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        """For imports of our own."""
        if not self._own:
            yield
            return
        theirs = {name: module for name, module in _take_modules().items() if module is not self._own.get(name)}
        sys.modules.update(self._own)
        try:
            yield
        finally:
            self._own = _take_modules()
            self._leave_what_is_free()
            sys.modules.update(theirs)

    def _leave_what_is_free(self) -> None:
        """Dynamo and our late imports look modules up by name, so those stay whose names the project does not use."""
        theirs = PathFinder.find_spec(_NAME)
        folders = list(theirs.submodule_search_locations or ()) if theirs else []
        for name, module in self._own.items():
            if name != _NAME and PathFinder.find_spec(name.split(".")[1], folders) is None:
                sys.modules[name] = module


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}
