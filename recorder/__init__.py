"""Records a PyTorch run to one trace file, for `nananalyze` to read anywhere.

The names load on first use, so that the analyzer can import `recorder.tracefile` where there is no torch.

PYTEST_DONT_REWRITE: pytest takes this for a part of its plug-in, and would warn if it was imported first.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recorder.debug.debug_inf_nan import debug_inf_nan
    from recorder.monitor.harm import BadStep
    from recorder.recording import Recorder, expected, name, record, step
    from recorder.tracefile.errors import TraceError
    from recorder.tracefile.messages import RecorderWarning
    from recorder.watching.checkpoint import load_state
    from recorder.watching.watcher import watch

__all__ = [
    "BadStep",
    "Recorder",
    "RecorderWarning",
    "TraceError",
    "debug_inf_nan",
    "expected",
    "load_state",
    "name",
    "record",
    "step",
    "watch",
]

_FIRST_FOLDER = os.stat(os.curdir)  # where the user's shell is, as nearly as can be known
_HOMES = {
    "RecorderWarning": "tracefile.messages",
    "TraceError": "tracefile.errors",
    "debug_inf_nan": "debug.debug_inf_nan",
    "BadStep": "monitor.harm",
    "watch": "watching.watcher",
    "load_state": "watching.checkpoint",
}


def __getattr__(attribute: str) -> Any:
    if attribute not in __all__:
        raise AttributeError(f"module 'recorder' has no attribute {attribute!r}")
    try:
        home = import_module(f"recorder.{_HOMES.get(attribute, 'recording')}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("recording needs PyTorch: install it, or nananalyze's `record` extra") from error
    globals()[attribute] = getattr(home, attribute)
    return globals()[attribute]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext recorder`. The magic needs the analyzer too, so it lives with the command."""
    import_module("nananalyze").load_ipython_extension(shell)


def __dir__() -> list[str]:
    return list(__all__)
