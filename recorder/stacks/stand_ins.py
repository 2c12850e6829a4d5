"""Frames that stand in for ones which have ended, so that a replayed call has the stack of the live one."""

from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_FUNCTION = (lambda _action: _action()).__code__
_METHOD = (lambda self, _action: _action()).__code__

# While a replay runs on its own thread: the frame in which the program waits, whose variables name things.
waiting: list[FrameType] = []


class Position(NamedTuple):
    code: CodeType
    offset: int


def position_of(frame: FrameType) -> Position:
    """Where the frame is, or the one that it stands in for was."""
    constants = frame.f_code.co_consts
    return constants[-1] if constants and type(constants[-1]) is Position else Position(frame.f_code, frame.f_lasti)


def stand_in(position: Position, namespace: dict[str, Any], *, is_method: bool) -> FunctionType:
    """A function on the position's line that only calls its last argument. A method takes its `self` first."""
    code, template = position.code, _METHOD if is_method else _FUNCTION
    lines = (line for start, stop, line in code.co_lines() if start <= position.offset < stop)
    names: dict[str, Any] = {name: getattr(code, name) for name in ("co_name", "co_qualname") if hasattr(code, name)}
    disguised = template.replace(
        co_filename=code.co_filename,
        co_firstlineno=next(lines, None) or code.co_firstlineno,
        co_consts=(*template.co_consts, position),
        **names,
    )
    return FunctionType(disguised, namespace)


def call_under(stand_ins: Sequence[FunctionType], owner: object, action: Callable[[], Any]) -> Any:
    """`stand_ins` are innermost first, and `owner` is the `self` of the method among them."""
    for function in stand_ins:
        action = partial(function, owner, action) if function.__code__.co_argcount == 2 else partial(function, action)
    return action()
