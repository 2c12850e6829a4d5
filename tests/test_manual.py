"""The manual's examples run and print what it shows, and its links lead somewhere."""

import io
import re
import shlex
import shutil

import pytest

from recorder.launch.flags import parse
from tests.support import ROOT
from tests.support.manual import PROGRAMS, assert_shows, blocks, run_examples
from tests.support.scripts import own_settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OWN_TESTS = ("notebooks.md", "pytest.md", "trace-format.md")  # in a kernel, in pytest, and with h5py alone
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def has_examples(page):
    languages = {language for language, _ in blocks(page)}
    return page.name not in OWN_TESTS and not languages.isdisjoint({"python", "console"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("continue\n"))  # for `break_at`
    shutil.copytree(ROOT / "samples", "samples")
    (tmp_path / "train.py").write_text(blocks(ROOT / "docs/symptoms/loss-is-nan.md")[0][1])
    with own_settings():
        run_examples(page)


def test_output_that_differs_in_its_words_is_noticed():
    assert_shows("nan born in step 3\n  ...", "nan born in step 41\nhelp: none")
    with pytest.raises(AssertionError):
        assert_shows("nan born in step 3", "inf born in step 3")


@each_page
def test_no_command_stands_in_a_block_that_is_not_run(page):
    skipped = [code for language, code in blocks(page) if not language or (language == "sh" and not has_examples(page))]
    commands = [line for code in skipped for line in code.splitlines() if line.startswith(("$ ", *PROGRAMS))]
    assert page.name in OWN_TESTS or commands == []


def test_the_batch_scripts_flags_are_the_launchers():
    (script,) = (code for language, code in blocks(ROOT / "docs/clusters.md") if language == "bash")
    assert parse(shlex.split(script.partition("-m nananalyze run")[2])).options == {"watch": True}


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
