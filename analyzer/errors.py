"""Errors that the user can act on."""

import difflib
from collections.abc import Iterable


class AnalysisError(Exception):
    """The question cannot be answered as asked. The message is one line that names the cause."""


def unknown(what: str, given: str, known: Iterable[str]) -> AnalysisError:
    """An error for a name that the trace lacks, with the nearest ones that it has."""
    names = sorted(set(known))
    containing = [name for name in names if given in name][:3]
    nearest = containing or difflib.get_close_matches(given, names, n=3, cutoff=0.0)
    hint = f"nearest: {', '.join(nearest)}" if nearest else f"the trace has no {what} at all"
    return AnalysisError(f"no {what} `{given}` in the trace; {hint}")
