import contextlib
import os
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


def shared_trace(path, tmp_path_factory):
    """A plain recording of the case, made once for all tests and workers. It must only be read."""
    own = tmp_path_factory.getbasetemp()
    trace = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / f"{path.stem}.h5"
    if not trace.exists():
        record_case(path, unfinished := tmp_path_factory.mktemp("case") / "run.h5")
        with contextlib.suppress(FileExistsError):  # another worker was quicker, and may be reading its own
            os.link(unfinished, trace)
    return trace
