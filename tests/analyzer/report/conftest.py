import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.analyzer.graph import programs


@pytest.fixture(scope="package")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    programs.train(folder / "bad.h5", programs.root_of_zero_in_step_2, steps=3, batch_name=programs.HOSTILE)
    programs.train(folder / "clean.h5", programs.healthy, steps=3)
    programs.train(folder / "other.h5", programs.rescaled, steps=3)
    return folder


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails if the page logs an error or asks for anything but its own file."""
    context = browser.new_context(viewport={"width": 1400, "height": 900}, offline=True)
    context.set_default_timeout(15_000)
    problems = []

    def open_page(path, **media):
        page = context.new_page()
        page.emulate_media(**media)
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []
