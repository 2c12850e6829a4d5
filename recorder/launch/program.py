"""Runs a script or a module as `__main__`, the way the interpreter does."""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

RECORDER_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OP_CALL = os.path.join("torch", "_ops.py")

# What the interpreter itself calls for `-m`. The public `run_module` takes `__main__` away again before `atexit`.
_run_module_as_main: Callable[..., object] = runpy._run_module_as_main  # type: ignore[attr-defined]


def run_program(target: str, arguments: tuple[str, ...], *, is_module: bool, on_path_set: Callable[[], None]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    path = os.path.join(os.getcwd(), target)
    is_archive = not is_module and pkgutil.get_importer(path) is not None  # a folder or a zip file
    has_own_entry = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if is_archive:
        sys.path[: int(has_own_entry)] = [path]
    elif has_own_entry:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
    on_path_set()
    if is_module:
        _run_module_as_main(target)
    elif is_archive:
        _run_module_as_main("__main__", alter_argv=False)
    else:
        _run_file(path, vars(main))


def _run_file(path: str, namespace: dict[str, Any]) -> None:
    namespace.update(__file__=path, __cached__=None)
    if path.endswith(".pyc"):
        compiled = namespace["__loader__"] = SourcelessFileLoader("__main__", path)
        exec(compiled.get_code("__main__") or "", namespace)
    else:
        loader = namespace["__loader__"] = SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)


def hide_own_frames() -> None:
    """Leaves the error that is on its way out to the interpreter, which will print it without the recorder's frames."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = hook
        while traceback and not traceback.tb_frame.f_code.co_filename.startswith(RECORDER_FOLDER):
            traceback = traceback.tb_next  # the `runpy` that started the recorder
        error.__traceback__ = traceback
        trim_frames(error)
        sys.last_traceback = error.__traceback__
        hook(kind, error, error.__traceback__)

    sys.excepthook = show


def trim_frames(error: BaseException) -> None:
    _trim_chain(error, set())


def _trim_chain(error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = _trimmed(error.__traceback__)
        _trim_chain(error.__cause__, seen)
        _trim_chain(error.__context__, seen)


def _trimmed(traceback: TracebackType | None) -> TracebackType | None:
    kept, is_own = [], False
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        is_own = file.startswith(RECORDER_FOLDER) or (is_own and file.endswith(_OP_CALL))
        if not is_own:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
