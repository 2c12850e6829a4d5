"""Stands between the program and the recorder: says whether ops are recorded, and keeps faults away from the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

from recorder.capture.caveats import Caveats
from recorder.internals.dispatch import Mode
from recorder.internals.private import Unobserved, never_compiled


class Gate:
    def __init__(self, caveats: Caveats) -> None:
        self.caveats = caveats
        self.mode = Mode()
        self.lock = RLock()  # autograd runs a thread for each device
        self.is_recording = False
        self.is_closed = False
        self.expected_depth = 0  # of `recorder.expected()` blocks
        self.before_op: Callable[[str], None] | None = None  # gets the op's name; what it raises reaches the program
        self.before_every_op: Callable[[str], None] | None = None  # what `before_op` goes back to after an interrupt

    def sees_ops(self) -> bool:
        """Whether an op that ran here and now would be recorded."""
        return self.is_recording and self.mode.is_active()

    @never_compiled
    def safely(self, action: Callable[..., object], *args: Any) -> None:
        """Runs the recorder's own code so that neither its ops nor its errors reach the run."""
        if self.is_closed:
            return
        try:
            self._run_unobserved(action, args)
        except Exception as error:
            self.report_fault(error)

    def _run_unobserved(self, action: Callable[..., object], args: tuple[Any, ...]) -> None:
        with self.lock, Unobserved():
            action(*args)

    def report_fault(self, error: Exception) -> None:
        if not self.is_closed:  # or a signal handler has closed the trace under the code that it interrupted
            self.caveats.fault(error)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the user's own code that is no part of the run, such as what they type into the debugger."""
        was_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was_recording and not self.is_closed

    def interrupt_next_op(self, action: Callable[[], None]) -> None:
        def interrupt(operator: str) -> None:
            self.before_op = self.before_every_op
            action()

        self.before_op = interrupt

    def close(self) -> None:
        self.is_recording, self.is_closed = False, True
