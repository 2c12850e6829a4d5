"""What we say of a failed test: under its traceback, and in a list at the end of the run."""

from typing import Any, NamedTuple

import pytest

_TITLE = "nananalyze"


class Note(NamedTuple):
    text: str  # its first line stands alone
    trace: str | None = None

    def attach_to(self, report: pytest.TestReport) -> None:
        """A section of the traceback reaches JUnit files too, and shows whatever `--show-capture` says."""
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section(_TITLE, self.text)
        else:
            report.sections.append((_TITLE, self.text))
        if self.trace:  # xdist carries a report's plain attributes over from the workers
            vars(report)[_TITLE] = [self.text.partition("\n")[0], self.trace]


class Summary:
    def __init__(self) -> None:
        self._kept: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if kept := vars(report).get(_TITLE):
            self._kept[report.nodeid] = kept

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._kept:
            terminalreporter.section(f"{_TITLE}: traces of failed tests")
        for test_id, (headline, trace) in self._kept.items():
            terminalreporter.line(f"{test_id}\n  {headline}\n  {trace}")
