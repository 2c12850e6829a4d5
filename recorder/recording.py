"""The public ways to record a run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import torch

from recorder import active
from recorder.full_recording import FullRecording
from recorder.loop.graphs import is_capturing
from recorder.options import Options, require_count
from recorder.session import Session
from recorder.taping.watched_run import WatchedRun

Result = TypeVar("Result")
Way = FullRecording | WatchedRun
Nameable = TypeVar("Nameable", bound=torch.Tensor | torch.nn.Module)


class Recorder:
    """Records every op inside its `with` block to `path`. docs/recording.md lists the options.

    With `watch=True` the block runs at full speed, and only a replay of a bad step is recorded.

    >>> with Recorder("run.h5") as rec:
    ...     for batch in loader:
    ...         with rec.step():
    ...             train(batch)
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._options = Options.from_keywords(options)
        self._given_path = self._last_path = Path(path)
        self._session: Session | None = None
        self._way: Way | None = None
        self._in_step = False

    @property
    def path(self) -> Path:
        """This rank's file. It changes if the process joins a group while it records."""
        session = self._session
        return self._last_path if session is None else session.sink.rank.path_of(session.sink.given_path)

    def __enter__(self) -> "Recorder":
        session = active.start(self, self._given_path, self._options)
        try:
            self._session = session
            self._way = (WatchedRun if self._options.watch else FullRecording)(session, self.close)
            self._way.start()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            was_open = active.owner() is self
            self.close(error)
            if error is None and was_open:
                way_of(self).answer_late()
        except BaseException:
            self.close(error)  # Ctrl-C may have landed before the hooks were gone
            raise
        finally:
            self._session = self._way = None

    def close(self, error: BaseException | None = None) -> None:
        """Saves what is held and seals the trace; `error` is noted as what ended the run.

        It may be called again, and from a signal handler. The rest of the `with` block runs unrecorded.
        """
        if (session := self._session) is None:
            return
        way = self._way or FullRecording(session, self.close)  # Ctrl-C may have landed in `__enter__`
        way.release()
        if active.owner() is not self:
            session.sink.save_held()  # the first call may be what a signal has interrupted
            return
        try:
            try:
                way.conclude(error)
            finally:
                active.finish(session, error)
        finally:
            self._last_path = self.path
            way.leave()

    @contextmanager
    def step(self, number: int | None = None) -> Iterator[None]:
        """Makes the block exactly one step. Ops between two blocks belong to the later one.

        `number` is the step's own number, which later steps count on from. Numbers only go up: a lower one is ignored.
        """
        way = way_of(self)
        if self._in_step:
            raise RuntimeError("already inside a step: steps cannot be nested")
        if number is not None:
            require_count("number", number, least=0)
        if is_capturing():  # its ops do not run, and a step could not end without a wait for the device
            yield
            return
        way.begin_step(number)
        self._in_step = True
        try:
            yield
        except BaseException as error:
            self._in_step = False
            way.end_step(error)
            raise
        self._in_step = False
        way.end_step(None)

    def name(self, target: Nameable, name: str) -> Nameable:
        """Gives a tensor or a module a name to show, and returns it."""
        _check_naming(target, name)
        way_of(self).name(target, name)
        return target

    def result(self, result: Result) -> Result:
        """Marks the running step's loss (a tensor, a number, or a mapping or tuple of them), and returns it."""
        if not is_capturing():
            way_of(self).add_result(result)
        return result

    def _run_step(self, step_fn: Callable[[], Result]) -> Result:
        with self.step():
            return self.result(step_fn())


def way_of(recorder: Recorder) -> Way:
    """For the launcher and the trainers' callbacks, which need more than the public methods."""
    if recorder._way is None:
        raise RuntimeError("not recording: use the recorder inside its `with` block")
    return recorder._way


def record(step_fn: Callable[[], Result], path: str | os.PathLike[str], steps: int = 1, **options: Any) -> Result:
    """Calls `step_fn()` `steps` times under a `Recorder`, and returns its last result."""
    if not callable(step_fn):
        raise TypeError(f"`step_fn` must be a function that runs one step, not {type(step_fn).__name__}")
    require_count("steps", steps, least=1)
    with Recorder(path, **options) as recorder:
        for _ in range(steps - 1):
            recorder._run_step(step_fn)
        return recorder._run_step(step_fn)


@contextmanager
def step() -> Iterator[None]:
    """`Recorder.step` of the running recorder. Does nothing when there is none, so it can stay in the code."""
    recorder = _current()
    if recorder is None:
        yield
    else:
        with recorder.step():
            yield


def name(target: Nameable, name: str) -> Nameable:
    """`Recorder.name` of the running recorder. Does nothing when there is none, so it can stay in the code."""
    if torch.compiler.is_compiling():
        return target
    _check_naming(target, name)
    if (recorder := _current()) is not None:
        return recorder.name(target, name)
    if (session := active.session()) is not None and session.gate.is_recording:
        session.gate.safely(session.marks.give_name, target, name)
    return target


@contextmanager
def expected() -> Iterator[None]:
    """An inf or nan born in the block is intended, like a mask. Does nothing when no recorder runs."""
    sessions = [] if torch.compiler.is_compiling() else active.sessions()
    for session in sessions:
        session.gate.expected_depth += 1
    try:
        yield
    finally:
        for session in sessions:
            session.gate.expected_depth -= 1


def _current() -> Recorder | None:
    owner = active.owner()
    return owner if isinstance(owner, Recorder) else None


def _check_naming(target: object, name: object) -> None:
    if not isinstance(target, torch.Tensor | torch.nn.Module) or not isinstance(name, str) or not name:
        raise TypeError(f"`name` takes a tensor or a module, then a text; got {type(target).__name__} and {name!r}")
