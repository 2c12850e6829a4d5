"""`import analyzer` gives the commands' findings as objects."""

import numpy as np
import pytest
import torch

import analyzer
import recorder


def record(path, divisor):
    weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))

    def step():
        loss = (weight / divisor).sum()
        loss.backward()
        return loss

    recorder.record(step, path)
    return path


def test_every_finding_is_an_object_that_outlives_the_file(tmp_path):
    good, bad = record(tmp_path / "good.h5", 2.0), record(tmp_path / "bad.h5", 0.0)

    with analyzer.open(bad) as run:
        finding, info, shown, replayed = run.first_bad(), run.info(), run.show(), run.replay()
        parting, gradients, timeline = run.diff(good).first, run.grads(), run.timeline()
        divisions = list(run.ops(op="div", phase="forward"))

    assert isinstance(finding, analyzer.FirstBad) and isinstance(finding.culprit.op, analyzer.Op)
    assert (finding.culprit.cause, finding.culprit.op.location.code) == (
        "division-by-zero",
        "loss = (weight / divisor).sum()",
    )
    assert divisions == [finding.culprit.op]
    assert (info.state, info.steps) == ("sealed", 1)
    assert np.array_equal(next(iter(shown.arrays().values())), [1, 2])
    assert (replayed.reproduced, replayed.cured_by) == (True, None)
    assert (parting.reason, parting.a.id) == ("argument", finding.culprit.op.id)
    assert [(each.name, each.status) for each in gradients.parameters] == [("weight", "non-finite")]
    assert [point.loss for point in timeline.points] == [np.inf]


def test_errors_name_the_cause(tmp_path):
    with pytest.raises(analyzer.TraceError, match="does not exist"):
        analyzer.open(tmp_path / "missing.h5")
    with analyzer.open(record(tmp_path / "run.h5", 2.0)) as run, pytest.raises(analyzer.AnalysisError, match="nearest"):
        run.show("0:999")


def test_every_exported_name_exists():
    assert all(hasattr(package, name) for package in (analyzer, recorder) for name in package.__all__)
