"""The culprit of every faulty case replays from its trace."""

import ast
import re

import pytest

from tests.support.commands import answer
from tests.support.traces import CASES, analyse, shared_trace

pytestmark = pytest.mark.without_pytest_frames


def expectation(case):
    return ast.literal_eval(re.search(r"^EXPECT = (.*)", case.read_text(), re.MULTILINE)[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case", [case for case in CASES if expectation(case)["verdict"] == "bad"], ids=lambda c: c.stem
)
def test_the_culprit_replays(case, tmp_path_factory):
    trace = shared_trace(case, tmp_path_factory)
    found = answer("replay", trace)
    if analyse(trace).culprit.op.phase == "input":
        assert (found["reproduced"], "from outside" in found["reason"]) == (None, True)
    else:
        assert found["reproduced"], found["reason"]
        assert "as recorded" in found["reason"]
