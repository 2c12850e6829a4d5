"""The cases with known answers, each recorded from two folders and at other line numbers."""

import json
import re
import runpy

import pytest

import recorder
from tests.analyzer.diff.support import run_diff
from tests.support import ROOT

CASES = sorted((ROOT / "tests" / "cases" / "diff").glob("*.py"))
SHIFT = 3


def record(case, folder, changed):
    folder.mkdir()
    script = folder / "train.py"
    script.write_text("\n" * SHIFT * changed + re.sub(r"  # culprit.*", "", case.read_text()))
    program = runpy.run_path(str(script))
    recorder.record(program["build"](changed), folder / "run.h5", steps=program["STEPS"])
    script.unlink()
    return folder / "run.h5"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_case(case, tmp_path):
    result = run_diff(record(case, tmp_path / "a", False), record(case, tmp_path / "b", True), "--json")
    answer = json.loads(result.stdout)
    first = answer["first"] or {}
    for key, wanted in runpy.run_path(str(case))["EXPECT"].items():
        assert {**first, "verdict": answer["verdict"]}[key] in (wanted if isinstance(wanted, list) else [wanted])
    assert result.exit_code == (answer["verdict"] == "different")
    assert answer["complete"] and answer["ops"] and not answer["source"]
    culprits = {number for number, line in enumerate(case.read_text().splitlines(), 1) if "# culprit" in line}
    named = {first[side]["location"]["line"] - SHIFT * (side == "b") for side in "ab" if first.get(side)}
    assert bool(named & culprits) == bool(culprits)
