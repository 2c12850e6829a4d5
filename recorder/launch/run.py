"""Runs a program under a recorder that starts when the program imports torch.

Many scripts set `CUDA_VISIBLE_DEVICES`, `OMP_NUM_THREADS` or `sys.path` first, and torch must load after that.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, MutableSequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import click

from recorder import environment
from recorder.internals.late_import import WhenImported
from recorder.launch.flags import DEFAULT_NAME, Request, parse
from recorder.launch.names import SharedName
from recorder.launch.pinning import Pins, restart_with_pinned_hashes
from recorder.launch.plan import Plan
from recorder.launch.program import RECORDER_FOLDER, hide_own_frames, run_program, trim_frames
from recorder.launch.termination import Termination
from recorder.launch.watchdog import Watchdog
from recorder.paths import first_bad_command
from recorder.tracefile.errors import TraceError

if TYPE_CHECKING:
    from recorder.launch.children import Children
    from recorder.recording import Recorder, Way
    from recorder.session import Session

_ABOUT_PYTEST = (
    "this trace holds all tests as one run, so a passing test's deliberate inf or nan can get the blame; "
    "`pytest --nananalyze` records and judges each test by itself"
)


class Terminated(BaseException):
    """What the trace names as the end of a run that a signal stopped."""


def main(arguments: list[str], command: str = DEFAULT_NAME) -> None:
    try:
        request = parse(arguments, command)
    except click.UsageError as error:
        _refuse(error.format_message())
    _check_files(request)
    if request.seed is not None:
        restart_with_pinned_hashes(request.seed)
    _run(Launch(request))


def run_rank(plan: str, command: list[str]) -> None:
    """For a script that is started again as a rank. `command` is what `python` would have been given."""
    is_module = command[0] == "-m"
    target, *arguments = command[is_module:]
    _run(Launch.of_rank(Plan.from_text(plan), target, tuple(arguments), is_module))


def begin_rank(text: str) -> Launch:
    """For a spawned process, which imports the script and only then calls its function."""
    plan = Plan.from_text(text)
    launch = Launch.of_rank(plan)
    launch.begin()
    sys.path[:] = plan.search_path
    launch.name.give_way()
    atexit.register(launch.end)  # importing the script may raise
    return launch


def _run(launch: Launch) -> None:
    try:
        launch.run()
    except SystemExit:
        raise
    except BaseException:
        hide_own_frames()
        raise


class Launch:
    """`plan` is given in a process that the program has started."""

    def __init__(self, request: Request, plan: Plan | None = None) -> None:
        self._request, self._plan = request, plan
        self._folder = os.getcwd()
        self._process = os.getpid()
        self._pins = Pins(request.seed, request.deterministic)
        self._exits = ExitStack()
        self.name = SharedName()
        self._termination = Termination(self._answer_signal)
        self._watchdog = Watchdog(self._termination, self._save, self._is_sealing)
        self._recorder: Recorder | None = None
        self._session: Session | None = None
        self._way: Way | None = None
        self._children: Children | None = None
        self._was_idle = False
        self._why_no_trace: str | None = "the program never imported torch"

    @classmethod
    def of_rank(cls, plan: Plan, target: str = "", arguments: tuple[str, ...] = (), is_module: bool = False) -> Launch:
        environment.guess = environment.Guess(environment.Rank(plan.rank, plan.world_size), plan.run_id)
        pins = plan.seed, plan.deterministic
        return cls(Request(Path(plan.output), target, arguments, is_module, *pins, plan.options), plan)

    def run(self) -> None:
        with self._exits:
            self.begin()
            request = self._request
            run_program(request.target, request.arguments, is_module=request.is_module, on_path_set=self.name.give_way)
        if self._children is not None:
            self._children.wait_for_traces()

    def begin(self) -> None:
        for part in (self._termination, self._watchdog):
            self._exits.callback(part.remove)
            part.install()
        self._exits.callback(self._say_what_was_written)
        self._pins.pin_python()
        for name, action in (("numpy", self._pins.pin_numpy), ("torch", self._start)):
            hook = WhenImported(name, action)
            self._exits.callback(hook.remove)
            hook.install()

    def end(self) -> None:
        self._exits.close()

    def run_function(self, were_idle: MutableSequence[int], function: Callable[..., object], *arguments: Any) -> None:
        """The first argument is the process's index. One that neither trains nor joins a group is no rank."""
        try:
            with self._exits:
                function(*arguments)
                if self._session is not None and self._way is not None and self._way.was_idle:
                    self._session.sink.discard()
        except BaseException as error:
            trim_frames(error)
            raise
        were_idle[arguments[0]] = self._session is not None and not self._session.sink.has_name

    def _run_forked(self, plan: Plan, *arguments: Any) -> None:
        """In the child, which has this launch's hooks, and its random state."""
        if self._children is not None and self._recorder is not None:
            self._children.remove()
            self._recorder.close()
        launch = Launch.of_rank(replace(plan, seed=None))
        launch.name = self.name
        launch.begin()
        launch.run_function(*arguments)

    def _start(self, torch: ModuleType) -> None:
        if os.getpid() != self._process:
            return
        self._pins.pin_torch(torch)
        if threading.current_thread() is not threading.main_thread():
            self._why_no_trace = "torch was first imported on another thread; import it at the top of the script"
            return
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if loading := [frame for frame in frames if _is_loading_the_recorder(frame)]:
            _when_returned(loading[-1], self._open_recorder)
        else:
            self._open_recorder()

    def _open_recorder(self) -> None:
        output = self._request.output
        path = output if os.getcwd() == self._folder else Path(self._folder, output)
        self._why_no_trace = None
        try:
            with self.name.taken_back():
                from recorder import active
                from recorder.launch.children import Children
                from recorder.recording import Recorder, way_of

            self._recorder = self._exits.enter_context(Recorder(path, **self._request.options))
        except (TraceError, OSError, ValueError, ImportError) as error:
            _refuse(str(error))
        self._session, self._way = active.session(), way_of(self._recorder)
        assert self._session is not None
        request = self._request
        plan = Plan(os.path.join(self._folder, output), request.seed, request.deterministic, request.options)
        self._children = Children(self._session, plan, self._run_forked, self._plan)
        self._exits.callback(self._children.remove)
        self._exits.callback(self._note_idleness)
        self._children.install()

    def _note_idleness(self) -> None:
        self._was_idle = self._way is not None and self._way.was_idle
        if self._was_idle and self._children is not None:
            self._children.note_unrecorded()

    def _save(self) -> None:
        """Nothing here waits for a device, whose stream may hang behind a dead rank. Any thread may call it."""
        if self._way is not None:
            self._way.save()

    def _is_sealing(self) -> bool:
        return self._session is not None and self._session.sink.is_sealing

    def _answer_signal(self, number: int, is_fatal: bool, interrupted: FrameType | None) -> None:
        """A program that handles SIGTERM needs its grace period for a checkpoint, so sealing waits until it ends."""
        self._watchdog.note_answer()
        if self._recorder is None or self._session is None:
            return
        sink = self._session.sink
        frames = traceback.walk_stack(interrupted) if interrupted else ()
        is_writing = any(frame.f_globals.get("__name__") == type(sink).__module__ for frame, _ in frames)
        if is_writing:
            sink.save_held()
        else:
            self._save()
        if is_fatal or is_writing:  # only `close` can finish a write that was interrupted
            self._note_idleness()
            self._recorder.close(Terminated(f"the process received {signal.Signals(number).name}"))
        if is_fatal:
            self._say_what_was_written()

    def _say_what_was_written(self) -> None:
        if os.getpid() != self._process or self._plan is not None:
            return
        if self._why_no_trace is not None:
            _say(f"nothing was recorded: {self._why_no_trace}")
        elif self._session is not None and self._children is not None and self._session.sink.rank.number == 0:
            rank = self._session.sink.rank
            path = self._request.output.with_name(self._session.sink.given_path.name)
            spawned = [path.with_name(each.name) for each in self._children.spawned_paths]
            if self._was_idle and not spawned:
                _say("no training step ran in this process's main thread")
            others = " and one file for each other rank" if rank.world_size > 1 else ""
            _say(f"recorded to {rank.path_of(path)}{' and one file for each spawned rank' if spawned else others}")
            for each in spawned or [path]:
                _say(f"next: {first_bad_command(each)}", prefix="")
            if Path(self._request.target).name in ("pytest", "py.test"):
                _say(_ABOUT_PYTEST)


def _is_loading_the_recorder(frame: FrameType) -> bool:
    """After `from recorder import name` it is a half-loaded module of ours that imports torch."""
    return (
        frame.f_code.co_name == "<module>"
        and frame.f_code.co_filename.startswith(RECORDER_FOLDER)
        and frame.f_globals["__name__"] != "__main__"
    )


def _when_returned(awaited: FrameType, action: Callable[[], None]) -> None:
    previous = sys.getprofile()

    def notice(frame: FrameType, event: str, argument: object) -> None:
        if frame is awaited and event == "return":
            sys.setprofile(previous)
            action()

    sys.setprofile(notice)


def _check_files(request: Request) -> None:
    if not request.is_module and not os.access(request.target, os.R_OK):
        reason = "permission denied" if os.path.exists(request.target) else "no such file"
        _refuse(f"cannot open the script {request.target!r}: {reason}")
    output = request.output
    if output.suffix == ".py":  # `-o train.py config.py` would move the script aside
        _refuse(f"-o takes the trace to write, such as run.h5, not the script {str(output)!r}")
    if os.path.isdir(output):
        _refuse(f"cannot write {str(output)!r}: it is a folder")
    if not os.path.isdir(output.parent):
        _refuse(f"cannot write {str(output)!r}: the folder {str(output.parent)!r} does not exist")


def _refuse(message: str) -> NoReturn:
    _say(f"error: {message}")
    raise SystemExit(2)


def _say(message: str, prefix: str = "nananalyze: ") -> None:
    with suppress(OSError, ValueError, RuntimeError):  # a closed log, or a signal that came in the middle of a print
        print(prefix + message, file=sys.stderr, flush=True)
