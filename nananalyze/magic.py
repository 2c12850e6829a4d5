"""`%%nananalyze` records a cell, and shows the answer under it."""

import os
import re
import shlex
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from IPython.core.error import UsageError
from IPython.display import display

import analyzer
from analyzer.render import first_bad, notebook, terminal
from nananalyze.cell import Cell
from nananalyze.flags import parse_flags
from nananalyze.names import own_names
from recorder import active
from recorder.capture.steps.marks import result_parts
from recorder.launch.flags import Request
from recorder.launch.pinning import Pins
from recorder.launch.program import trim_frames
from recorder.recording import Recorder, way_of
from recorder.rules.harm import How
from recorder.tracefile.errors import TraceError
from recorder.tracefile.files import absolute

_DEFAULT_TRACE = "nananalyze.h5"  # it is replaced without asking, so no user's file should have the name
_ANSWER_FLAGS = ("--all", "--stack")
_MAX_PARTS = 200  # of one variable


@dataclass
class CellMagic:
    _shell: Any
    _written: set[Path]  # by this kernel, which may replace them

    def run(self, line: str, body: str) -> None:
        words = _words(line)
        request = _request([word for word in words if word not in _ANSWER_FLAGS])
        try:
            cell = Cell(self._shell, body)
        except SyntaxError as error:
            self._fail(error.with_traceback(None))
            return
        try:
            path, raised = self._record(cell, request)
        except TraceError as error:
            raise UsageError(str(error)) from None
        try:
            if raised is not None:
                self._fail(raised)
        finally:
            _show_answer(path, show_all="--all" in words, show_stack="--stack" in words)

    def _record(self, cell: Cell, request: Request) -> tuple[Path, BaseException | None]:
        """The trace's path, and what the cell raised."""
        is_ours = str(request.output) == _DEFAULT_TRACE or absolute(request.output) in self._written
        recorder = Recorder(request.output, **({"overwrite": is_ours} | request.options))
        folder, raised, has_begun = Path.cwd(), None, False
        try:
            with recorder:
                has_begun = True
                self._written.add(absolute(request.output))
                _pin(request)
                cell.run()
                _hand_over_variables(cell, recorder)
        except BaseException as error:
            if not has_begun:
                raise
            raised = error
        path = recorder.path.expanduser()
        return path if Path.cwd() == folder else folder / path, raised

    def _fail(self, error: BaseException) -> None:
        """A `raise` would put the magic's plumbing into the traceback, and the traceback below the answer."""
        trim_frames(error)
        result = self._shell.displayhook.exec_result
        if result is None or not result.info.raw_cell.lstrip().startswith("%%nananalyze"):
            raise error  # other code has called the magic, and must stop too
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
            traceback = traceback.tb_next
        try:
            raise error
        except BaseException:  # IPython's reports and its debugger look at the exception that is being handled
            self._shell.showtraceback((type(error), error.with_traceback(traceback), traceback), tb_offset=0)
        result.error_in_exec = error


def _words(line: str) -> list[str]:
    flags = re.sub(r"(^|\s)#.*", "", line)
    try:
        return shlex.split(flags.replace("\\", "\\\\") if os.name == "nt" else flags)
    except ValueError as error:
        raise UsageError(f"cannot read the flags: {error}") from None


def _request(words: list[str]) -> Request:
    if (outer := active.session()) is not None:
        raise UsageError(f"already recording to {outer.sink.path}: recorders cannot be nested")
    try:
        return parse_flags(words, output=_DEFAULT_TRACE)
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None


def _pin(request: Request) -> None:
    pins = Pins(request.seed, request.deterministic)
    pins.pin_python()
    pins.pin_numpy(np)
    pins.pin_torch(torch)


def _hand_over_variables(cell: Cell, recorder: Recorder) -> None:
    """A later cell will read them, so `out = model(x)` with a nan in `out` is not clean."""
    if active.owner() is not recorder:
        return
    for name, variable in cell.assigned():
        for part_name, part in islice(result_parts(name, variable, depth=1), _MAX_PARTS):
            if isinstance(part, torch.Tensor):
                way_of(recorder).hand_over(part_name, part, How.LEFT)


def _show_answer(path: Path, **detail: bool) -> None:
    with own_names():
        try:
            with analyzer.open(path) as run:
                finding = run.first_bad()
            lines = list(first_bad.to_lines(finding, finding.trace, **detail))
            lines += [] if finding.culprit else [terminal.labelled("trace", str(path))]
        except Exception as error:  # the cell's own outcome stands
            lines = [terminal.labelled("error", f"could not read {path}: {error}", "bold red")]
    forms = {"text/plain": notebook.lines_to_text(lines), "text/html": notebook.lines_to_html(lines)}
    display(forms, raw=True)  # type: ignore[no-untyped-call]
