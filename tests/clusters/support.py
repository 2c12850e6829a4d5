import runpy
from pathlib import Path

import recorder
from analyzer.findings.first_bad import first_bad
from analyzer.run import Run

CASES = sorted((Path(__file__).parents[1] / "cases" / "first_bad").glob("*.py"))


def analyse(*paths):
    with Run(paths) as run:
        return first_bad(run, None)


def ops_of(step):
    return [step.op(index) for index in range(len(step))]


def record_case(path, trace):
    case = runpy.run_path(str(path))
    recorder.record(case["build"](), trace, steps=case["STEPS"])
    return case["EXPECT"]
