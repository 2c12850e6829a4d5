"""Whole scripts with their own checks, evaluation, sampling and exceptions. The labels are model-labelled."""

import pytest

from tests.support.scripts import CASES, expected_of, run_script

SCRIPTS = sorted((CASES / "scripts").glob("*.py"))
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.without_pytest_frames]


def check(script, finding, said):
    expect = expected_of(script)
    assert (finding.verdict, finding.gaps) == (expect.pop("verdict"), ())
    if finding.culprit is None:
        assert "went bad" not in said
        return
    op = finding.culprit.op
    assert "# culprit" in script.read_text().splitlines()[op.location.line - 1]
    got = {"phase": op.phase, "step": op.step, "module": op.module, "cause": finding.culprit.cause}
    assert [
        key for key, wanted in expect.items() if got[key] not in (wanted if type(wanted) is list else [wanted])
    ] == []
    assert "went bad" in said


@pytest.mark.parametrize("keep_last", [None, 1])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script(script, keep_last, tmp_path, capsys):
    finding = run_script(script, tmp_path / "run.h5", keep_last=keep_last)
    check(script, finding, capsys.readouterr().err)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script_with_summaries_that_arrive_late(script, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NANANALYZE_BATCHED", "1")
    finding = run_script(script, tmp_path / "run.h5", keep_last=3)
    check(script, finding, capsys.readouterr().err)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_watched_script(script, tmp_path, capsys):
    check(script, run_script(script, tmp_path / "run.h5", watch=True), capsys.readouterr().err)
