import runpy

import analyzer
import recorder
from tests.support import ROOT

CASES = sorted((ROOT / "tests" / "cases" / "first_bad").glob("*.py"))


def analyse(*paths, above=None):
    with analyzer.open(*paths) as run:
        return run.first_bad(above=above)


def ops_of(step):
    return [step.op(index) for index in range(len(step))]


def record_case(path, trace):
    case = runpy.run_path(str(path))
    recorder.record(case["build"](), trace, steps=case["STEPS"])
    return case["EXPECT"]
