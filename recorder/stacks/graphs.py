"""Finds the user's lines behind code that a compiler has generated."""

import re
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from recorder.stacks.frames import locals_of

_TRACED_LINE = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
RERUNS: set[CodeType] = set()  # the functions that run a compiled region's graph again


class Line(NamedTuple):
    file: str
    number: int
    function: str


def traced_lines(frame: FrameType, number: int) -> list[Line]:
    """For the `forward` of an FX graph: the lines that made its running node, outermost first."""
    if not frame.f_code.co_filename.startswith("<eval_with_key>"):
        return []
    module: Any = locals_of(frame).get("self")
    index = (getattr(module, "_lineno_map", None) or {}).get(number - frame.f_code.co_firstlineno)
    nodes = [] if index is None else list(module.graph.nodes)[index : index + 1]
    trace = "".join(node.meta.get("stack_trace") or "" for node in nodes)
    return [Line(file, int(line), function) for file, line, function in _TRACED_LINE.findall(trace)]


def is_rewritten(code: CodeType) -> bool:
    """By Dynamo, whose line for the call of a graph is only the first of the function."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and code in dynamo.orig_code_map
