"""Acts on a module once the program has imported it, so that the recorder need not pay for the import itself."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class WhenImported(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def install(self) -> None:
        if self._name in sys.modules:
            self._action(sys.modules[self._name])
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        waiting = [each._action for each in sys.meta_path if isinstance(each, WhenImported) and each._name == name]
        spec.loader = _Loader(name, spec.loader.path, waiting)  # Python asks no other finder
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, actions: list[Callable[[ModuleType], None]]) -> None:
        super().__init__(name, path)
        self._actions = actions

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        while self._actions:  # the module keeps its loader, which must not keep the recording alive
            self._actions.pop()(module)
