"""How the recorder speaks to the user while their training runs. It lives here because the journal warns too."""

import sys
import warnings
from contextlib import suppress

is_muted = False  # while the pytest plug-in records a test


class RecorderWarning(RuntimeWarning):
    """The recorder could not do all that it was asked. Training is not affected."""


def warn(message: str) -> None:
    if is_muted:
        return
    try:
        # With no real file, Python quotes no line of ours under the message.
        warnings.warn_explicit(f"nananalyze: {message}", RecorderWarning, "<recorder>", 0, module="recorder")
    except RecorderWarning as warning:  # `-W error` must not turn a fault of ours into the end of the run
        with suppress(OSError, ValueError):
            print(warning, file=sys.stderr)
