"""Paths and files: opening, creating and replacing them without ever losing a trace."""

import contextlib
import errno
import glob
import itertools
import os
import stat
import sys
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import IO

from recorder.tracefile.errors import TraceError

if sys.platform != "win32":
    import fcntl


def shown(path: str | os.PathLike[str]) -> str:
    """A path as it can stand in a one-line message."""
    text = os.fspath(path)
    return text if text.isprintable() and text else repr(text)


def reason(error: BaseException) -> str:
    """An exception as a clause in a one-line message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + " ".join(error.strerror[1:].split())
    return " ".join(str(error).split()) or type(error).__name__


def absolute(path: str | os.PathLike[str]) -> Path:
    """Follows links, so that replacing the file does not replace a link to it."""
    try:
        text = os.fsdecode(path)
        if text:
            return Path(os.path.realpath(os.path.expanduser(text)))
    except (TypeError, ValueError, OSError) as error:
        raise TraceError(f"{path!r} is not a usable path: {reason(error)}") from error
    raise TraceError("the trace's path is empty")


def _require_regular(path: Path, mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise TraceError(f"{shown(path)} is a folder, not a trace file")
    if not stat.S_ISREG(mode):
        raise TraceError(f"{shown(path)} is not a regular file")


def open_trace(path: Path) -> IO[bytes]:
    try:
        status = path.stat()
        _require_regular(path, status.st_mode)  # opening a pipe would wait for ever
        if not status.st_size:
            raise TraceError(f"{shown(path)} is empty")
        return path.open("rb")
    except FileNotFoundError as error:
        raise TraceError(f"{shown(path)} does not exist") from error
    except (OSError, ValueError) as error:
        raise TraceError(f"cannot read {shown(path)}: {reason(error)}") from error


def create_trace(path: Path, opening: bytes, *, overwrite: bool) -> FileIO:
    """Create `path` with `opening` in it. If that fails, a file that was there stays there."""
    try:
        earlier = move_aside(path)
        try:
            file = _create(path, opening)
        except OSError:
            if earlier and not path.exists():
                earlier.rename(path)
            raise
        if earlier and overwrite:
            earlier.unlink()
    except FileNotFoundError as error:
        raise TraceError(f"cannot write {shown(path)}: the folder {shown(path.parent)} does not exist") from error
    except OSError as error:
        raise TraceError(f"cannot write {shown(path)}: {reason(error)}") from error
    return file


def move_aside(path: Path) -> Path | None:
    """Move the file at `path`, if any, to the first free name of `path.1`, `path.2` and so on."""
    try:
        _require_regular(path, path.stat().st_mode)
    except FileNotFoundError:
        return None
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def retire(path: Path, *, overwrite: bool | None = False) -> None:
    """Takes an earlier run's file out of the way, unless that run is still going."""
    if path.is_file() and not is_in_use(path) and (earlier := move_aside(path)) and overwrite:
        earlier.unlink()


def _create(path: Path, opening: bytes) -> FileIO:
    file = FileIO(path, "x+")
    try:
        write_all(file, opening)
    except OSError:
        file.close()
        path.unlink()
        raise
    lock_for_recording(file)
    return file


def lock_for_recording(file: FileIO) -> None:
    if sys.platform != "win32":
        # Not flock: forked workers would inherit that, and it would keep HDF5's own tools out.
        with contextlib.suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_being_recorded(file: IO[bytes]) -> bool:
    """Whether another process holds the writer's lock. False on a file system that has no locks."""
    if sys.platform != "win32":
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.lockf(file, fcntl.LOCK_UN)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def claim(file: IO[bytes]) -> None:
    """Makes `is_in_use` true of a journal until it is closed, while it is being sealed."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_in_use(path: Path) -> bool:
    """Whether another process is recording to the file or sealing it. False on a file system that has no locks."""
    if sys.platform != "win32" and os.path.isfile(path := absolute(path)):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def write_all(file: FileIO, data: bytes | memoryview) -> None:
    written = file.write(data)
    while written < len(data):
        written += file.write(memoryview(data)[written:])


def sync(file: FileIO) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some file systems have no fsync
            raise


@contextlib.contextmanager
def replacing(target: Path, mode: int) -> Iterator[FileIO]:
    """A new file that takes the place of `target` only once it is whole and on disk."""
    with contextlib.suppress(FileNotFoundError):
        _require_regular(target, target.stat().st_mode)
    prefix = f".{target.name}.sealing-" if len(os.fsencode(target.name)) < 200 else ".sealing-"
    temporary = target.with_name(prefix + os.urandom(4).hex())
    try:
        with FileIO(temporary, "x+") as file:
            with contextlib.suppress(OSError):
                temporary.chmod(stat.S_IMODE(mode))
            yield file
            sync(file)
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    with contextlib.suppress(OSError):
        for leftover in target.parent.glob(glob.escape(f".{target.name}.sealing-") + "[0-9a-f]" * 8):
            leftover.unlink()  # from a sealing that was killed
