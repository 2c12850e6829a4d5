import ast
import contextlib
import re
import runpy

import torch

import recorder
from tests.support import ROOT
from tests.support.traces import analyse

CASES = ROOT / "tests" / "cases"


def expected_of(script):
    return ast.literal_eval(re.search(r"^EXPECT = (.*)", script.read_text(), re.M)[1])


@contextlib.contextmanager
def own_settings():
    """Scripts change torch's global switches."""
    try:
        yield
    finally:
        torch.autograd.set_detect_anomaly(False)
        torch.use_deterministic_algorithms(False)
        torch.set_grad_enabled(True)


def run_recorded(program, path, **options):
    """Records a whole program, however it ends, and returns the finding."""
    with own_settings(), contextlib.suppress(Exception, SystemExit), recorder.Recorder(path, **options):
        program()
    return analyse(path)


def run_script(script, path, **options):
    return run_recorded(lambda: runpy.run_path(str(script), run_name="__main__"), path, **options)
