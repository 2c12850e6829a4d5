"""The recording of one test, which the test should be unable to notice."""

from pathlib import Path
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from recorder import active
from recorder.launch.program import trim_frames
from recorder.recording import Recorder
from recorder.tracefile import messages

if TYPE_CHECKING:
    from analyzer.reading.model import Frame

_COMPLAINTS = (AssertionError, ValueError, ArithmeticError, pytest.fail.Exception)


class Failure(NamedTuple):
    """What is needed of an exception, whose traceback holds the test's tensors."""

    lines: frozenset[tuple[str, int]]
    may_be_over_numbers: bool

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        lines = frozenset((frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__))
        return cls(lines, isinstance(error, _COMPLAINTS))

    def is_at(self, frame: "Frame | None") -> bool:
        return frame is not None and (frame.file, frame.line) in self.lines


class Recording:
    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self.failures: list[Failure] = []
        self.has_failed_subtest = False
        self.fault: Exception | None = None
        self.tests_own_trace: Path | None = None
        self._recorder = Recorder(path, **options)
        messages.is_muted = True  # a test may check its stderr and its warnings
        try:
            self._recorder.__enter__()
        except BaseException:
            messages.is_muted = False
            raise
        session = active.session()
        assert session is not None
        self._sink = session.sink
        active.give_way = self._give_way
        self.is_running = True

    @property
    def path(self) -> Path:
        return self._recorder.path

    def note_failed_subtest(self, error: BaseException) -> None:
        self.has_failed_subtest = True
        self.failures.append(Failure.of(error))

    def stop(self, error: BaseException | None) -> None:
        if not self.is_running:
            return
        self.is_running = False
        self._sink.wants_seal = error is not None or self.has_failed_subtest  # it is most of a short test's cost
        try:
            self._recorder.__exit__(None if error is None else type(error), error, None)
        except Exception as fault:
            self.fault = fault
        finally:
            active.give_way, messages.is_muted = None, False
        if error is not None:
            trim_frames(error)
            self.failures.append(Failure.of(error))

    def _give_way(self, path: Path) -> None:
        self.tests_own_trace = path.expanduser().absolute()
        try:
            self._recorder.close()
        finally:
            active.give_way, messages.is_muted = None, False
