"""The culprit of every faulty case replays from its trace."""

import ast
import re
import runpy

import pytest

import recorder
from tests.support import ROOT
from tests.support.commands import answer
from tests.support.traces import analyse

CASES = sorted((ROOT / "tests" / "cases" / "first_bad").glob("*.py"))


def expectation(case):
    return ast.literal_eval(re.search(r"^EXPECT = (.*)", case.read_text(), re.MULTILINE)[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case", [case for case in CASES if expectation(case)["verdict"] == "bad"], ids=lambda c: c.stem
)
def test_the_culprit_replays(case, tmp_path):
    program = runpy.run_path(str(case))
    recorder.record(program["build"](), tmp_path / "run.h5", steps=program["STEPS"])
    found = answer("replay", tmp_path / "run.h5")
    if analyse(tmp_path / "run.h5").culprit.op.phase == "input":
        assert (found["reproduced"], "from outside" in found["reason"]) == (None, True)
    else:
        assert found["reproduced"], found["reason"]
        assert "as recorded" in found["reason"]
