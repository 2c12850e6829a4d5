"""Reads a trace and says where its numbers went wrong. Needs no torch.

>>> with analyzer.open("run.h5") as run:
...     assert run.first_bad().verdict == "clean"

The names load on first use, so that `nananalyze --help` stays quick.

PYTEST_DONT_REWRITE: pytest takes this for a part of its plug-in, and would warn if it was imported first.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from analyzer.errors import AnalysisError
from recorder.tracefile.errors import TraceError

if TYPE_CHECKING:
    from analyzer.api import Analysis, Diff, FirstBad, Grads, Graph, Info, OpDetails, Replay, Timeline
    from analyzer.reading.model import Frame, Op, Value

__all__ = [
    "Analysis",
    "AnalysisError",
    "Diff",
    "FirstBad",
    "Frame",
    "Grads",
    "Graph",
    "Info",
    "Op",
    "OpDetails",
    "Replay",
    "Timeline",
    "TraceError",
    "Value",
    "open",
]


def open(path: str | os.PathLike[str], *more_paths: str | os.PathLike[str]) -> "Analysis":
    """Opens a trace, or the traces of a distributed run given as files, a glob or a folder."""
    from analyzer.api import Analysis

    return Analysis(path, *more_paths)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'analyzer' has no attribute {name!r}")
    return getattr(import_module("analyzer.reading.model" if name in ("Frame", "Value") else "analyzer.api"), name)
