"""The pause around a capture, with stand-ins for the three calls that need a GPU. test_gpu.py has the real thing."""

import torch

import recorder
from analyzer.reading.trace import Trace
from tests.support.traces import ops_of


def test_capture_is_not_recorded_and_replay_makes_summaries_stale(tmp_path, monkeypatch):
    x, graph = torch.ones(4), torch.cuda.CUDAGraph
    memory = x.numpy()
    stand_ins = {"capture_begin": lambda _: None, "capture_end": lambda _: None, "replay": lambda _: memory.fill(2)}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(graph, name, stand_in)

    with recorder.Recorder(tmp_path / "run.h5"):
        graph.capture_begin(None)
        x.exp()
        graph.capture_end(None)
        x.sum()
        graph.replay(None)
        x.sum()

    with Trace(tmp_path / "run.h5") as trace:
        assert [op.inputs[0].summary.mean for op in ops_of(trace.step(0))] == [1, 2]
        assert ["CUDA graph" in gap for gap in trace.gaps] == [True]
    assert {name: getattr(graph, name) for name in stand_ins} == stand_ins
