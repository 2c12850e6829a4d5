"""Models whose tensors are replaced, added or renamed while they are watched."""

import copy
import math
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import recorder
from tests.support.training import analyze, notes

GOOD, BAD = torch.ones(2, 3), torch.full((2, 3), math.nan)


def training_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        model(x.to(next(model.parameters()).dtype)).sum().backward()
        optimizer.step()

    return step


def contents(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


CHANGES = {
    "buffer assigned": lambda model: setattr(model[1], "running_mean", torch.ones(3)),
    "model cast": lambda model: model.double(),
    "module replaced": lambda model: model.__setitem__(1, nn.BatchNorm1d(3, affine=False)),
    "module added": lambda model: model.append(nn.BatchNorm1d(3, affine=False)),
    "table of buffers replaced": lambda model: setattr(model[1], "_buffers", nn.BatchNorm1d(3)._buffers),
}


@pytest.mark.parametrize("change", CHANGES)
def test_buffers_that_came_between_calls_are_rewound(path, change):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recorder.watch(training_step(model, optimizer), path, state=[model, optimizer], on_bad="skip") as step:
        for _ in range(3):
            step(GOOD)
        CHANGES[change](model)
        before = contents(model)
        step(BAD)
    assert contents(model) == before


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean()
        return super().forward(x.nan_to_num())


def test_buffer_assigned_in_forward_is_checked_before_the_update(path):
    model = Averaging()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recorder.watch(training_step(model, optimizer), path, state=[model, optimizer]) as step:
        step(GOOD)
        before = contents(model)
        with pytest.raises(recorder.BadStep, match=r"`average`.*the weights are as they were"):
            step(BAD)
    assert contents(model) == before


def test_buffer_first_replaced_late_in_a_run_is_checked_before_the_update(path):
    model = nn.Linear(3, 1)
    model.register_buffer("best", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train = training_step(model, optimizer)

    def step(score):
        if score is not None:
            model.best = torch.tensor(score)
        train(GOOD)

    with recorder.watch(step, path, state=[model, optimizer]) as watched:
        for _ in range(5):
            watched(None)
        with pytest.raises(recorder.BadStep, match=r"step 5 .*`best`.*the weights are as they were"):
            watched(math.nan)
    assert model.best == 0


def test_history_follows_lazy_added_and_renamed_parameters(path):
    model = nn.Sequential(nn.LazyLinear(3, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recorder.watch(training_step(model, optimizer), path, state=[model, optimizer]) as step:
        step(GOOD)
        model.append(nn.Linear(3, 1, bias=False))
        step(GOOD)
        optimizer.add_param_group({"params": model[1].parameters()})
        step(GOOD)
        model._modules["head"] = model._modules.pop("1")
        step(GOOD)
    assert [(part["steps"], part["parameters"]) for part in notes(path, "history")] == [
        ([0, 1], ["0.weight"]),
        ([2], ["0.weight", "1.weight"]),
        ([3], ["0.weight", "head.weight"]),
    ]


@contextmanager
def skipping(api, step, path, model, optimizer):
    """Yields the step to call, under `watch` or under a Recorder."""
    if api == "watch":
        with recorder.watch(step, path, state=[model, optimizer], on_bad="skip") as watched:
            yield watched
    else:
        with recorder.Recorder(path, on_bad="skip"):
            yield step


class Smoothed(Averaging):
    def forward(self, x):
        return super().forward(x) + self.average


class Positions(nn.Linear):
    """Grows a cache as rotary embeddings do."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("mask", torch.zeros(0, 0))
        self.length = 0

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.mask = len(x), torch.full((len(x), len(x)), -math.inf).triu(1)
        return super().forward(self.mask[: len(x), : len(x)].softmax(1) @ x)


@pytest.mark.parametrize("api", ["watch", "Recorder"])
@pytest.mark.parametrize("cast", [nn.Module.float, nn.Module.double])
def test_skip_puts_back_a_buffer_that_forward_replaced(path, api, cast):
    model = Smoothed()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with skipping(api, training_step(model, optimizer), path, model, optimizer) as step:
        step(GOOD)
        before = contents(cast(model))
        step(BAD)
    assert contents(model) == before
    assert model.average.dtype == model.weight.dtype


class Remembering(nn.GRU):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("hidden", None)

    def forward(self, x):
        output, hidden = super().forward(x, self.hidden)
        self.hidden = hidden.detach()
        return output


@pytest.mark.parametrize("api", ["watch", "Recorder"])
def test_training_recovers_from_a_ruined_hidden_state(path, api):
    torch.manual_seed(0)
    model = Remembering()
    reference = copy.deepcopy(model)
    plain_step = training_step(reference, torch.optim.SGD(reference.parameters(), 0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with skipping(api, training_step(model, optimizer), path, model, optimizer) as step:
        for batch in (GOOD, BAD, GOOD, GOOD):
            step(batch)
    for _ in range(3):
        plain_step(GOOD)
    assert contents(model) == contents(reference)


@pytest.mark.parametrize("api", ["watch", "Recorder"])
def test_skip_leaves_a_cache_and_its_length_in_agreement(path, api):
    model = Positions()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with skipping(api, training_step(model, optimizer), path, model, optimizer) as step:
        step(GOOD)
        step(BAD.repeat(3, 1))
        assert len(model.mask) == model.length
        step(GOOD.repeat(2, 1))
    assert model.weight.isfinite().all()
    assert analyze("info", path)["gaps"] == []


def test_rewind_does_not_hide_a_part_that_the_step_built(path):
    class Growing(Smoothed):
        def forward(self, x):
            self.head = self.head or nn.Identity()
            return self.head(super().forward(x))

    model = Growing()
    model.head = None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with skipping("watch", training_step(model, optimizer), path, model, optimizer) as step:
        step(BAD)
    assert isinstance(model.head, nn.Identity)


@pytest.mark.parametrize("api", ["watch", "Recorder"])
def test_tensor_stashed_on_a_module_is_freed_when_the_program_drops_it(path, api):
    model = Averaging()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train, freed = training_step(model, optimizer), []
    model.activations = torch.ones(3)

    def stashing_step():
        previous = weakref.ref(model.activations)
        model.activations = torch.ones(3)
        freed.append(previous() is None)
        train(GOOD)

    with skipping(api, stashing_step, path, model, optimizer) as step:
        for _ in range(3):
            step()
    assert freed == [True] * 3


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


COMPILERS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, torch.rand(2, 3), check_trace=False),
    "scripted part": lambda model: Holder(torch.jit.script(model)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error:nananalyze")
@pytest.mark.parametrize("api", ["watch", "Recorder"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_torchscript_model_is_rewound(path, api, compiler):
    model = COMPILERS[compiler](nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with skipping(api, training_step(model, optimizer), path, model, optimizer) as step:
        step(GOOD)
        before = contents(model)
        step(BAD)
    assert contents(model) == before
    assert analyze("first-bad", path)["culprit"]["step"] == 1
