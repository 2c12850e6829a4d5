"""Whether or not torch lets compiled code run under the recorder, it must come out of a recording as it went in."""

import warnings

import torch

import recorder
from recorder.internals.eagerness import COMPILED_CODE_SURVIVES_MODES
from tests.support.traces import analyse


def test_nothing_is_compiled_again_and_a_change_to_eager_is_announced(tmp_path):
    graphs, compiled_runs = [], []

    def backend(graph, examples):
        graphs.append(graph)
        return lambda *inputs: compiled_runs.append(1) or graph(*inputs)

    loss_of = torch.compile(lambda x: x.log().sum(), backend=backend, fullgraph=True)
    x = torch.full((3,), -1.0)
    loss_of(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recorder.record(lambda: loss_of(x), tmp_path / "run.h5", steps=12)
    loss_of(x)

    announced = sum("op by op" in str(warning.message) for warning in caught)
    assert (len(graphs), len(compiled_runs), announced) == ((1, 14, 0) if COMPILED_CODE_SURVIVES_MODES else (1, 2, 1))
    assert analyse(tmp_path / "run.h5").culprit.op.operator.name == "aten.log.default"
