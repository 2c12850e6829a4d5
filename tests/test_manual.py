"""The manual's examples run, their commands print the headline shown, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

import recorder
from analyzer.commands import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a terminal or a trainer, and have their own tests.
NOT_ALONE = ("break_at=", "Trainer(")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def check_commands(page):
    for block in blocks(page, "console"):
        command, headline = block.splitlines()[:2]
        output = CliRunner().invoke(main, shlex.split(command)[2:]).output
        assert output.split()[: len(headline.split())] == headline.split(), command


@pytest.mark.parametrize(
    "page", ["watching", "recording", "long-runs", "scripts-and-trainers", "commands", "inspecting", "gradients"]
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    examples = [code for code in blocks(f"docs/{page}.md", "python") if not any(word in code for word in NOT_ALONE)]
    assert examples
    for code in examples:
        script = tmp_path / (named[1] if (named := re.match(r"# (\S+\.py)\n", code)) else "example.py")
        script.write_text(code)
        with suppress(recorder.BadStep):
            exec(compile(code, script, "exec"), names)
    check_commands(f"docs/{page}.md")


def test_the_readme_shows_real_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "samples/float16_transformer.py"))
    output = CliRunner().invoke(main, ["first-bad", "float16_transformer.h5"]).output

    # Numbers, signs and the later evidence depend on the processor's float16 arithmetic, and on the thread count.
    shown, printed = (
        re.sub(r"\d[\d.,]*", "N", text.replace("-inf", "inf")).splitlines()
        for text in (*blocks("README.md", "console"), output)
    )
    if sys.version_info < (3, 11):  # its code objects do not know their class
        shown = [line.replace("Attention.forward", "forward") for line in shown]
    assert shown[1:7] == printed[:6] and shown[-1] in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
