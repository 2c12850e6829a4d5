"""Runs a program under a recorder that starts when the program imports torch.

Many scripts set `CUDA_VISIBLE_DEVICES`, `OMP_NUM_THREADS` or `sys.path` first, and torch must load after that.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, NoReturn

import click

from recorder.internals.late_import import WhenImported
from recorder.launch.flags import DEFAULT_NAME, Request, parse
from recorder.launch.names import SharedName
from recorder.launch.pinning import Pins, restart_with_pinned_hashes
from recorder.launch.program import RECORDER_FOLDER, hide_own_frames, run_program
from recorder.launch.termination import Termination
from recorder.paths import first_bad_command
from recorder.tracefile.errors import TraceError

if TYPE_CHECKING:
    from recorder.recording import Recorder, Way
    from recorder.session import Session


class Terminated(BaseException):
    """What the trace names as the end of a run that SIGTERM stopped."""


def main(arguments: list[str], command: str = DEFAULT_NAME) -> None:
    try:
        request = parse(arguments, command)
    except click.UsageError as error:
        _refuse(error.format_message())
    _check_files(request)
    if request.seed is not None:
        restart_with_pinned_hashes(request.seed)
    try:
        Launch(request).run()
    except SystemExit:
        raise
    except BaseException:
        hide_own_frames()
        raise


class Launch:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._folder = os.getcwd()
        self._process = os.getpid()
        self._pins = Pins(request.seed, request.deterministic)
        self._exits = ExitStack()
        self._name = SharedName()
        self._recorder: Recorder | None = None
        self._session: Session | None = None
        self._way: Way | None = None
        self._was_idle = False
        self._why_no_trace: str | None = "the program never imported torch"

    def run(self) -> None:
        termination = Termination(self._save)
        with self._exits as exits:
            exits.callback(termination.remove)
            exits.callback(self._say_what_was_written)
            termination.install()
            self._pins.pin_python()
            for name, action in (("numpy", self._pins.pin_numpy), ("torch", self._start)):
                hook = WhenImported(name, action)
                exits.callback(hook.remove)
                hook.install()
            request = self._request
            run_program(request.target, request.arguments, is_module=request.is_module, on_path_set=self._name.give_way)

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
            with self._name.taken_back():
                from recorder import active
                from recorder.recording import Recorder, way_of

            self._recorder = self._exits.enter_context(Recorder(path, **self._request.options))
        except (TraceError, OSError, ValueError, ImportError) as error:
            _refuse(str(error))
        self._session, self._way = active.session(), way_of(self._recorder)
        self._exits.callback(self._note_idleness, self._way)

    def _note_idleness(self, way: Way) -> None:
        self._was_idle = way.was_idle

    def _save(self, is_fatal: bool, interrupted: FrameType | None) -> None:
        """A program that handles SIGTERM needs its grace period for a checkpoint, so sealing waits until it ends."""
        if self._recorder is None or self._session is None or self._way is None:
            return
        sink = self._session.sink
        frames = traceback.walk_stack(interrupted) if interrupted else ()
        is_writing = any(frame.f_globals.get("__name__") == type(sink).__module__ for frame, _ in frames)
        if is_fatal or is_writing:  # only `close` can finish a write that was interrupted
            self._recorder.close(Terminated("the process received SIGTERM"))
        else:
            self._way.save()
        if is_fatal:
            self._say_what_was_written()

    def _say_what_was_written(self) -> None:
        if os.getpid() != self._process:
            return
        if self._why_no_trace is not None:
            _say(f"nothing was recorded: {self._why_no_trace}")
        elif self._session is not None and self._session.sink.rank.number == 0:
            sink = self._session.sink
            path = self._request.output.with_name(sink.given_path.name)
            if self._was_idle:
                _say("no training step ran in this process's main thread; processes that it starts are not recorded")
            rank = sink.rank
            others = " and one file for each other rank" if rank.world_size > 1 else ""
            _say(f"recorded to {rank.path_of(path)}{others}")
            _say(f"next: {first_bad_command(path)}", prefix="")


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
