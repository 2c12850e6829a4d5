"""Reads the variables of running frames, to call things by the names that the user gave them."""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from recorder.stacks import stand_ins
from recorder.stacks.frames import locals_of
from recorder.stacks.sources import origin_of

_MAX_ITEMS = 200  # of one container


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def program_frames() -> list[FrameType]:
    """The running frames, innermost first, less the recorder's own."""
    return [frame for frame in frames_from(sys._getframe()) if origin_of(frame.f_code.co_filename) != "recorder"]


def _running_frames() -> Iterator[FrameType]:
    return (frame for innermost in (sys._getframe(), *stand_ins.waiting) for frame in frames_from(innermost))


def user_scopes() -> list[list[tuple[str, Any]]]:
    """The variables of each of the user's frames, innermost first, and then their globals."""
    frames = [frame for frame in _running_frames() if origin_of(frame.f_code.co_filename) == "user"]
    scopes = [*map(locals_of, frames), *{id(frame.f_globals): frame.f_globals for frame in frames}.values()]
    return [[(name, item) for name, item in list(scope.items()) if _is_public(name)] for scope in scopes]


def _is_public(name: str) -> bool:
    return not name.startswith(("_", "@"))  # pytest keeps the parts of an `assert` in `@py_assert0` and so on


def attributes_of_callers() -> Iterator[tuple[str, Any]]:
    """What the objects hold whose methods are running, a library's trainer among them."""
    for frame in _running_frames():
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and origin_of(code.co_filename) in ("user", "library"):
            yield from islice(_members("self", locals_of(frame).get("self")), _MAX_ITEMS)


def user_variables() -> Iterator[tuple[str, Any]]:
    """The variables of the user's frames, innermost first, then what those hold one level down."""
    variables = [variable for scope in user_scopes() for variable in scope]
    yield from variables
    for name, holder in variables:
        yield from islice(_members(name, holder), _MAX_ITEMS)


def _members(name: str, holder: Any) -> Iterator[tuple[str, Any]]:
    # Types are tested directly, since `isinstance` and attribute access can run a proxy object's code.
    kind = type(holder)
    if kind in (list, tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(holder))
    elif kind is dict:
        yield from ((f"{name}[{key!r}]", item) for key, item in list(holder.items()) if type(key) in (str, int))
    elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
        try:
            attributes = list(object.__getattribute__(holder, "__dict__").items())
        except Exception:
            return
        prefix = "" if name == "self" else f"{name}."
        yield from ((f"{prefix}{key}", item) for key, item in attributes)


def variable_name(target: object) -> str:
    """The user's name for an object, or ""."""
    return next((name for name, item in user_variables() if item is target and name != "self"), "")
