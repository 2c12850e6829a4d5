"""The one recording that a process may run at a time."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from recorder.options import Options
from recorder.session import Session
from recorder.sink import Sink
from recorder.tracefile.strings import Strings


class _Recording(NamedTuple):
    owner: object
    session: Session
    process: int


_recording: _Recording | None = None
judging: list[Session] = []  # of `debug_inf_nan`, which may run beside a recording
give_way: Callable[[Path], None] | None = None  # ends a recording that the program has not asked for


def start(new_owner: object, path: Path, options: Options) -> Session:
    global _recording
    if give_way is not None and session() is not None:
        give_way(path)
    if (outer := session()) is not None:
        raise RuntimeError(f"already recording to {outer.sink.path}: recorders cannot be nested")
    strings = Strings()
    _recording = _Recording(new_owner, Session(Sink(path, strings, options), strings, options), os.getpid())
    return _recording.session


def finish(ending: Session, error: BaseException | None) -> None:
    """Writes what is left and seals the trace."""
    global _recording
    _recording = None
    try:
        ending.close(error)
    finally:
        ending.sink.close()


def _own() -> _Recording | None:
    """A forked worker inherits its parent's recording, but records nothing."""
    return _recording if _recording is not None and _recording.process == os.getpid() else None


def session() -> Session | None:
    return recording.session if (recording := _own()) else None


def sessions() -> list[Session]:
    """The recording's, and those that only judge."""
    return [each for each in (session(), *judging) if each is not None]


def owner() -> object:
    return recording.owner if (recording := _own()) else None
