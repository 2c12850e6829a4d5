"""Reads a running frame without disturbing it."""

import sys
from types import FrameType
from typing import Any

_LOCALS_ARE_A_SNAPSHOT = sys.version_info < (3, 13)
_CO_OPTIMIZED = 1


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's locals that leaves nothing behind in the frame."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    # The frame's own snapshot would keep deleted tensors alive. Empty it, unless the program holds it as `locals()`.
    held_by_program = sys.getrefcount(snapshot) > 3
    if _LOCALS_ARE_A_SNAPSHOT and frame.f_code.co_flags & _CO_OPTIMIZED and not held_by_program and not frame.f_trace:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            snapshot.pop(name, None)
    return found
