from functools import cache

import pytest

from tests.analyzer.graph import programs
from tests.analyzer.report import browsers
from tests.analyzer.report.programs import RUNS


@pytest.fixture(scope="package")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    programs.train(folder / "bad.h5", programs.root_of_zero_in_step_2, steps=3, batch_name=programs.HOSTILE)
    programs.train(folder / "clean.h5", programs.healthy, steps=3)
    programs.train(folder / "other.h5", programs.rescaled, steps=3)
    return folder


@pytest.fixture(scope="package")
def reports(traces):
    """Records a run and writes its report when a test first asks for it. Both browsers read the same file."""

    @cache
    def report(name, *options):
        trace, output = traces / f"{name}.h5", traces / f"{name}.html"
        if not trace.exists():
            RUNS[name](trace)
        result = programs.run("report", trace, "-o", output, *options)
        assert result.exit_code == 0, result.output
        return output

    return report


@pytest.fixture(scope="module", params=[browsers.chromium, browsers.firefox], ids=lambda start: start.__name__)
def browser(request):
    with request.param() as driver:
        yield browsers.Page(driver)


@pytest.fixture
def visit(browser, reports):
    """Opens a report. The test fails if the page meets an error or asks for anything but its own file."""
    visited = []

    def open_report(name, *options, fragment="", size=browsers.DESKTOP):
        assert not visited or browser.problems() == []
        browser.open(f"{reports(name, *options).as_uri()}#{fragment}", size)
        visited.append(name)
        return browser

    yield open_report
    browser.run("localStorage.clear()")
    assert browser.problems() == []
