"""`pytest --nananalyze` in real pytest processes, one of them for most checks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tests.hosts.pages import examples
from tests.support import ROOT, commands

PYTEST = ("-m", "pytest", "-p", "nananalyze.pytest_plugin")
NOT_BLAMED = "no inf or nan is seen to have caused this failure"
DIVISION = "nan born in step 0, forward, in `aten.div`: 0 / 0"


def python(folder, *words):
    """With no plug-ins but those named, so that it does not matter which are installed."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
    environment = inherited | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)


def run_suite(folder, *flags):
    shutil.copy(Path(__file__).with_name("suite.py"), folder / "test_suite.py")
    (folder / "test_shares.py").write_text(*examples("pytest.md", "python"))
    done = python(folder, *PYTEST, "--junitxml=report.xml", "--strict-markers", "-W", "error::RuntimeWarning", *flags)
    cases = list(ElementTree.parse(folder / "report.xml").iter("testcase"))
    reports = {case.get("name"): "\n".join(part.text or "" for part in case) for case in cases}
    return SimpleNamespace(
        folder=folder,
        status=done.returncode,
        printed=done.stdout + done.stderr,
        outcomes={case.get("name"): [part.tag for part in case] for case in cases},
        tracebacks={name: re.split("\n-+ nananalyze -+\n", text)[0] for name, text in reports.items()},
        notes={name: "".join(re.split("\n-+ nananalyze -+\n", text)[1:]) for name, text in reports.items()},
        listed=dict(re.findall(r"^\S+::(.*)\n  .*\n  (\S+\.h5)$", done.stdout, re.MULTILINE)),
    )


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("recorded"), "--nananalyze", "-p", "xdist", "-n", "1")


def test_outcomes_and_tracebacks_are_as_without_the_flag(recorded, tmp_path):
    plain = run_suite(tmp_path)

    assert (recorded.status, recorded.outcomes) == (plain.status, plain.outcomes)
    assert plain.outcomes["test_deliberate_nan"] == plain.outcomes["test_own_recorder[False]"] == []
    for name in ("test_shape_error", "test_fixture_raises"):
        assert recorded.tracebacks[name] == plain.tracebacks[name]
    assert not any(plain.notes.values()) and not (tmp_path / "nananalyze-traces").exists()


def test_the_manual_shows_real_output(recorded):
    assert recorded.notes["test_an_empty_row"].startswith(*examples("pytest.md", "text"))


@pytest.mark.parametrize(
    ("test", "beginning"),
    [
        ("test_odd_ids[a/b]", DIVISION),
        ("test_close", DIVISION),
        ("test_item", DIVISION),
        ("test_assert_over_several_lines", DIVISION),
        ("test_fixture_raises", DIVISION),
        ("test_unittest", DIVISION),
        ("test_fixture_breaks_the_model", "nan born in step 0, forward, in `aten.sqrt_`"),
        ("test_real_nan_after_a_deliberate_one", "nan born in step 0, forward, in `aten.sqrt`"),
        ("test_nan_from_collection", "nan first read in step 0, by `aten.abs`: `LOADED[0]` came in with nan"),
        ("test_training", f"training went bad, which may or may not be why the test failed\n{DIVISION}"),
        ("test_nan_on_both_sides", "both sides of the comparison hold nan, which may or may not"),
        ("test_masks_compared_by_numpy", "the failing line read an inf that is no overflow, which may or may not"),
        ("test_wrong_shape", NOT_BLAMED),
        ("test_wrong_name", f"{NOT_BLAMED}\nnote: the test also met nan from `aten.div`"),
        ("test_shape_error", f"{NOT_BLAMED}\ntrace:"),
        ("test_same_mask_on_both_sides", NOT_BLAMED),
        (
            "test_own_recorder[True]",
            "not examined: the test started a recorder of its own\nnext: nananalyze first-bad own",
        ),
    ],
)
def test_a_failure_gets_its_finding(recorded, test, beginning):
    assert recorded.notes[test].startswith(beginning)


def test_only_the_traces_of_failed_tests_are_kept_and_listed(recorded):
    silent = {"test_no_torch", "test_unrecorded", "test_deliberate_nan", "test_skip", "test_xfail"}
    own = {"test_own_recorder[False]", "test_own_recorder[True]"}

    assert not any(recorded.notes[name] for name in silent)
    assert recorded.listed.keys() == recorded.outcomes.keys() - silent - own
    kept = sorted((recorded.folder / "nananalyze-traces").glob("*.h5"))
    assert kept == sorted(recorded.folder / path for path in recorded.listed.values())
    for name in ("test_odd_ids[a/b]", "test_subtests"):
        trace = recorded.folder / recorded.listed[name]
        assert commands.run("first-bad", trace).output.startswith(DIVISION)
        assert commands.answer("info", trace)["state"] == "sealed"


def test_a_project_with_modules_of_our_names_is_watched_and_loses_a_stale_trace(tmp_path):
    tests = tmp_path / "tests"  # which is on the path only once it is collected
    tests.mkdir()
    for name in ("recorder", "analyzer"):
        (tests / f"{name}.py").write_text("WHOSE = 'theirs'")
    (tests / "test_names.py").write_text(
        """\
import os, recorder, torch
def test_fails_at_first():
    assert (torch.nn.Linear(1, 1)(torch.ones(1)) * 0).reciprocal().mul(0).isfinite().all() or os.path.exists("kept")
def test_names():
    import analyzer, recorder
    assert analyzer.WHOSE == recorder.WHOSE == "theirs"
"""
    )
    flags = "--nananalyze", "--nananalyze-dir=kept", "--nananalyze-flags=--watch"
    twice = f"""
import glob, pytest
for _ in range(2):
    status = pytest.main({[*PYTEST[2:], *flags]})
    print("status", int(status), "traces", len(glob.glob("kept/*.h5")))
"""
    printed = python(tmp_path, "-c", twice).stdout

    assert "1 failed, 1 passed" in printed and "--> test_names.py:3" in printed
    assert re.findall("status .*", printed) == ["status 1 traces 1", "status 0 traces 0"]


@pytest.fixture
def light_suite(tmp_path):
    (tmp_path / "test_light.py").write_text(
        """\
import sys
def test_modules():
    loaded = [name for name in sys.modules if name.startswith(("torch", "numpy", "recorder", "analyzer", "nananalyze"))]
    assert sorted(loaded) == ["nananalyze", "nananalyze.pytest_plugin"]
"""
    )
    return tmp_path


def test_without_the_flag_the_installed_entry_point_imports_nothing(light_suite):
    assert "1 passed" in python(light_suite, "-m", "pytest", "-p", "nananalyze").stdout


@pytest.mark.parametrize(("flags", "complaint"), [("--wach", "--watch"), ("--on-bad raise", "do not apply to tests")])
def test_a_bad_flag_stops_the_run(light_suite, flags, complaint):
    done = python(light_suite, *PYTEST, "--nananalyze", f"--nananalyze-flags={flags}")

    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert complaint in done.stdout and "no tests ran" in done.stdout


def test_the_launcher_points_to_the_plug_in(tmp_path):
    (tmp_path / "test_inf.py").write_text("import torch\ndef test_inf():\n    assert torch.zeros(1).log().isinf()")
    done = python(tmp_path, "-m", "recorder", "-m", "pytest")

    assert done.returncode == 0 and "`pytest --nananalyze`" in done.stderr.splitlines()[-1]
