"""Records each test's set-up and call, and adds the finding to the report of one that fails."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Generator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from nananalyze.names import own_names
from nananalyze.pytest_plugin.folder import TraceFolder
from nananalyze.pytest_plugin.summary import Note

if TYPE_CHECKING:
    from nananalyze.pytest_plugin.recording import Recording

__tracebackhide__ = True

Wrapper = Generator[None, None, None]


class Hooks:
    """Nothing of ours loads before collection has ended: it sets the path, and may set variables that torch reads."""

    def __init__(self, config: pytest.Config) -> None:
        self._flags = config.getoption("nananalyze_flags")
        self._folder = TraceFolder(config)
        self._options: dict[str, Any] = {}
        self._recording: Recording | None = None
        self._why_unrecorded: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if find_spec("torch") is None:
            _refuse("--nananalyze needs PyTorch: install it, or nananalyze's `record` extra")
        self._options = _options_from(self._flags)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._why_unrecorded = None
        if not item.get_closest_marker("no_nananalyze"):
            self._start()
        try:
            return (yield)
        except BaseException as error:
            self._stop(error)
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        try:
            yield
        except BaseException as error:
            self._stop(error)
            raise
        caught = getattr(item, "_excinfo", None)  # by a `unittest.TestCase`, which never raises
        self._stop(caught[0].value if caught else None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Outermost, so that an xfail has had its say."""
        report = yield
        recording = self._recording
        if recording is None:
            if report.failed and self._why_unrecorded:
                Note(f"not recorded: {self._why_unrecorded}").attach_to(report)
        elif not recording.is_running:
            self._conclude(recording, item, report)
        elif report.failed and call.excinfo:
            recording.note_failed_subtest(call.excinfo.value)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._stop(None)  # under --setup-only there was no call
        self._recording = None

    def pytest_unconfigure(self) -> None:
        self._stop(None)
        self._folder.close()

    def _start(self) -> None:
        try:
            with warnings.catch_warnings(), own_names():
                warnings.simplefilter("ignore")  # the test's filters are on, and may turn one into an error
                from nananalyze.pytest_plugin.recording import Recording

            self._recording = Recording(self._folder.scratch_file(), self._options)
        except Exception as error:
            self._why_unrecorded = str(error)

    def _stop(self, error: BaseException | None) -> None:
        if self._recording is not None:
            self._recording.stop(error)

    def _conclude(self, recording: Recording, item: pytest.Item, report: pytest.TestReport) -> None:
        self._recording = None
        try:
            if report.passed or report.failed:
                self._folder.forget(item.nodeid)
            if not (report.failed or recording.has_failed_subtest):
                return
            with warnings.catch_warnings(), own_names():
                warnings.simplefilter("ignore")
                from nananalyze.pytest_plugin.explaining import explain

                note = explain(recording, self._folder, item.nodeid)
        except Exception as error:  # the test's outcome stands
            note = Note(f"could not examine this test: {error}")
        if note is not None:
            note.attach_to(report)


def _options_from(flags: str) -> dict[str, Any]:
    if not flags:
        return {}
    import click

    with own_names():
        from nananalyze.flags import parse_flags

    try:
        request = parse_flags(shlex.split(flags), output="")
    except (click.UsageError, ValueError) as error:
        _refuse(f"--nananalyze-flags: {error.format_message() if isinstance(error, click.UsageError) else error}")
    if request.output.name or request.seed is not None or {"on_bad", "break_at"} & request.options.keys():
        _refuse("--nananalyze-flags: -o, --seed, --deterministic, --on-bad and --break-at do not apply to tests")
    return request.options


def _refuse(message: str) -> NoReturn:
    pytest.exit(message, returncode=pytest.ExitCode.USAGE_ERROR)
