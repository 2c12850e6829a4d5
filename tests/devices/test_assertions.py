"""An assertion in a kernel ends the device's context, and is heard of only at some later call."""

import subprocess
import sys
import warnings

import pytest

from analyzer.reading.trace import Trace
from tests.devices import asserting
from tests.devices.accelerator import gauges
from tests.support import ROOT
from tests.support.traces import analyse, ops_of


def train_until_it_asserts(*arguments):
    if gauges is None:
        command = [sys.executable, "-m", asserting.__name__, *map(str, arguments)]
        said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
        assert "device-side assert" in said
        assert "recorder failed" not in said
        return
    with pytest.raises(RuntimeError, match="device-side assert"), warnings.catch_warnings(record=True) as said:
        asserting.train(*arguments)
    assert not [each for each in said if "recorder failed" in str(each.message)]
    gauges.failed = 0


@pytest.mark.parametrize("kind", ["bce", "bce_module", "multinomial"])
@pytest.mark.parametrize("watch", ["", "watch"])
def test_the_nan_that_a_kernel_refuses_gets_its_line_and_cause(tmp_path, kind, watch):
    train_until_it_asserts(kind, tmp_path / "run.h5", watch)

    finding = analyse(tmp_path / "run.h5")
    assert (finding.verdict, finding.culprit.op.step, finding.culprit.cause) == ("bad", 2, "log-of-negative")
    assert "# culprit" in finding.culprit.op.location.code


def test_the_summaries_before_a_bad_index_survive(tmp_path):
    train_until_it_asserts("target", tmp_path / "run.h5")

    with Trace(tmp_path / "run.h5") as trace:
        (logarithm,) = (op for op in ops_of(trace.step(2)) if op.operator.name == "aten.log.default")
    assert logarithm.outputs[0].summary.nan == 32
    assert analyse(tmp_path / "run.h5").verdict != "clean"


def test_a_watched_run_that_asserts_on_an_index_is_not_called_clean(tmp_path):
    train_until_it_asserts("target", tmp_path / "run.h5", "watch")

    assert analyse(tmp_path / "run.h5").verdict != "clean"
