"""Updates that run on autograd's own thread, and updates inside a CUDA graph."""

import contextlib
import threading

import pytest
import torch
from torch import nn

import recorder
from tests.devices.accelerator import cost_of, device_events
from tests.support.processes import steps_in
from tests.support.traces import analyse
from tests.support.ways import blamed, in_every_way, run, train


class UpdatesInBackward:
    def __init__(self, device):
        torch.manual_seed(0)
        self.model, self.x, self.threads = nn.Linear(4, 2).to(device), torch.ones(3, 4, device=device), set()
        self.optimizers = {each: torch.optim.SGD([each], 0.01) for each in self.model.parameters()}
        self.state = [self.model, *self.optimizers.values()]
        for parameter in self.optimizers:
            parameter.register_post_accumulate_grad_hook(self.update)

    def update(self, parameter):
        self.threads.add(threading.get_ident())
        self.optimizers[parameter].step()
        self.optimizers[parameter].zero_grad()

    def step(self, weight):
        loss = (self.model(self.x) * weight).abs().sqrt().mean()  # root
        loss.backward()
        return loss

    def weights(self):
        return [parameter.tolist() for parameter in self.model.parameters()]


@in_every_way
@pytest.mark.parametrize("on_bad", ["raise", "skip"])
def test_an_update_inside_backward_is_held_back(way, on_bad, device, tmp_path):
    training, plain = UpdatesInBackward(device), UpdatesInBackward(device)
    plain.step(1.0), plain.step(2.0)

    with pytest.raises(recorder.BadStep, match="step 2") if on_bad == "raise" else contextlib.nullcontext():
        run(way, training.step, training.state, [1.0, 2.0, 0.0], tmp_path / "run.h5", on_bad=on_bad)

    step, phase, code = blamed(analyse(tmp_path / "run.h5"))
    assert (step, phase, code.endswith("# root")) == (2, "backward", True)
    assert training.weights() == plain.weights()
    assert threading.get_ident() not in training.threads


@pytest.mark.parametrize(("options", "kept"), [({}, [0, 1, 2, 3]), ({"window": (1, 3)}, [1, 2])])
def test_all_updates_of_a_backward_pass_are_one_step(options, kept, device, tmp_path):
    training = UpdatesInBackward(device)

    answer = train("recorded", training.step, training.state, [1.0, 2.0, 3.0, 4.0], tmp_path / "run.h5", **options)

    assert (steps_in(tmp_path / "run.h5"), answer.gaps) == (kept, ())


class Graphed:
    """Warms up, captures a whole update, and replays it, each in a step of its own."""

    def __init__(self, device, capture):
        torch.manual_seed(0)
        self.model, self.x, self._capture = nn.Linear(4, 2).to(device), torch.ones(3, 4, device=device), capture
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.state = [self.model, self.optimizer]

    def update(self):
        self.loss = self.model(self.x.log() + 1).square().mean()
        self.loss.backward()
        self.optimizer.step()
        self.loss = self.loss.detach() * 1  # an op after the update

    def step(self, what):
        if what == "replay":
            self.graph.replay()
            return self.loss
        self.optimizer.zero_grad()
        if what == "capture":
            self.graph = self._capture(self.update)
        else:
            self.update()
        return None

    def weights(self):
        return str([parameter.tolist() for parameter in self.model.parameters()])


def capture_on_cuda(action):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    return graph


@pytest.fixture
def side_stream():
    """A graph's warm-up must not run on the default stream."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@pytest.fixture
def captured_costs(monkeypatch):
    """The stand-in has no graphs, so it runs what is captured, between the same two calls, and counts its cost."""
    for name in ("capture_begin", "capture_end"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, lambda graph: None)
    costs = []

    def capture(action):
        torch.cuda.CUDAGraph.capture_begin(capture)
        costs.append(cost_of(action))
        torch.cuda.CUDAGraph.capture_end(capture)

    return capture, costs


@in_every_way
@pytest.mark.standin
def test_a_captured_update_gains_no_launch_and_no_wait(way, device, captured_costs, tmp_path):
    (capture, costs), steps = captured_costs, ["warm up", "warm up", "capture", "warm up"]
    training, plain = Graphed(device, capture), Graphed(device, capture)
    list(map(plain.step, steps))

    run(way, training.step, training.state, steps, tmp_path / "run.h5")

    assert costs[1] == costs[0] and costs[0].waits == 0


@pytest.mark.standin
@in_every_way
def test_a_whole_step_may_be_captured(way, device, captured_costs, tmp_path):
    (capture, costs), training = captured_costs, Graphed(device, None)
    training.step("warm up")
    capture(lambda: training.step("warm up"))

    if way == "watched":
        with recorder.watch(training.step, tmp_path / "run.h5", state=training.state) as step:
            capture(lambda: step("warm up"))
    else:
        with recorder.Recorder(tmp_path / "run.h5", watch=way == "taped") as recording:
            capture(recording.step()(lambda: training.step("warm up")))

    assert costs[1] == costs[0]


@in_every_way
@pytest.mark.standin
def test_a_nan_inside_a_graph_is_never_clean_and_is_not_run_again(way, device, monkeypatch, tmp_path):
    training, replays = Graphed(device, None), []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph))
    loss = torch.full((), torch.nan, device=device)

    answer = train(way, lambda _: torch.cuda.CUDAGraph.replay(None) or loss, training.state, [0], tmp_path / "run.h5")

    assert (answer.verdict, len(replays)) == ("bad" if way == "watched" else "inconclusive", 1)


@in_every_way
@pytest.mark.gpu
@pytest.mark.usefixtures("side_stream")
def test_a_real_graph_holds_only_the_programs_kernels(way, tmp_path):
    steps = ["warm up", "warm up", "capture", "replay", "replay"]
    training, plain = Graphed("cuda", capture_on_cuda), Graphed("cuda", capture_on_cuda)
    list(map(plain.step, steps))

    answer = train(way, training.step, training.state, steps, tmp_path / "run.h5")

    assert training.weights() == plain.weights()
    assert answer.verdict == ("clean" if way == "watched" else "inconclusive")
    assert kernels_of(training.graph) == kernels_of(plain.graph)


@in_every_way
@pytest.mark.gpu
@pytest.mark.usefixtures("side_stream")
def test_a_nan_inside_a_real_graph_is_never_clean(way, tmp_path):
    training = Graphed("cuda", capture_on_cuda)
    list(map(training.step, ["warm up", "warm up", "capture", "replay"]))
    training.x.neg_()

    assert train(way, training.step, training.state, ["replay"], tmp_path / "run.h5").verdict != "clean"


def kernels_of(graph):
    events = device_events(lambda: (graph.replay(), torch.cuda.synchronize()))
    return sorted(event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA)
