"""Every `first-bad` case, with its tensors on the device."""

import runpy

import pytest
import torch

import recorder
from tests.support.traces import CASES, analyse

pytestmark = pytest.mark.filterwarnings("ignore")


def goes_bad_unrecorded(case):
    step = case["build"]()
    losses = [step() for _ in range(case["STEPS"])]
    return any(isinstance(loss, torch.Tensor) and not loss.isfinite().all() for loss in losses)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_gets_its_answer_recorded_and_watched(path, device, tmp_path):
    script = tmp_path / path.name
    script.write_text(path.read_text().replace('"cpu"', f'"{device}"'))  # as in `autocast` and `GradScaler`
    if "import lightning" in path.read_text():
        pytest.importorskip("lightning")
    was_bad = goes_bad_unrecorded(runpy.run_path(str(path)))
    with torch.device(device):
        case = runpy.run_path(str(script))
        try:
            is_bad = goes_bad_unrecorded(case)
        except (RuntimeError, TypeError, ValueError) as error:
            pytest.skip(f"the case itself does not run on this device: {str(error)[:80]}")
        if was_bad and not is_bad:
            pytest.skip("other kernels and random numbers keep its loss finite here, even unrecorded")
        for watch in (False, True):
            recorder.record(case["build"](), tmp_path / f"{watch}.h5", steps=case["STEPS"], watch=watch)

    expected = case["EXPECT"]["verdict"]
    for finding in (analyse(tmp_path / f"{watch}.h5") for watch in (False, True)):
        assert (finding.verdict, finding.gaps) == ("bad" if is_bad else expected, ())
        if expected == "bad":
            assert "# culprit" in path.read_text().splitlines()[finding.culprit.op.location.line - 1]
