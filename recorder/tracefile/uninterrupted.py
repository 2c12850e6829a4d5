"""Runs work where Ctrl-C cannot land in the middle of it.

HDF5 writes through Python methods, and crashes the process after one of them raises. Any signal handler may raise,
but handlers run only in the main thread.
"""

import contextlib
import threading
from collections.abc import Callable


class _StoppedError(Exception):
    pass


def run_uninterrupted(work: Callable[[Callable[[], None]], None]) -> None:
    """Call `work(checkpoint)` in a thread. Once the caller is interrupted, `checkpoint()` raises to end the work."""
    busy, stopped = threading.RLock(), False
    errors: list[BaseException] = []

    def checkpoint() -> None:
        if stopped:
            raise _StoppedError

    def run() -> None:
        try:
            with busy:
                checkpoint()
                work(checkpoint)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="nananalyze-seal")
    try:
        if _start(thread):
            thread.join()
        else:
            run()
    except BaseException:
        stopped = True
        while True:  # an interrupted `join` cannot be trusted again, and the caller is about to close the files
            with contextlib.suppress(KeyboardInterrupt), busy:
                break
        raise
    if errors:
        raise errors.pop()


def _start(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting, or the process may have no more threads
        return thread.ident is not None
    return True
