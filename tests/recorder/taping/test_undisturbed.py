"""A replay leaves the run as it would have been. Each program has a nan metric, so that a healthy step is replayed."""

import copy
import functools
import gc
import itertools
import logging
import random
import signal
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recorder
from tests.support.traces import analyse
from tests.support.training import Training, batches, step_numbers

PROGRAMS = []
CALLS = 0


def program(function):
    PROGRAMS.append(function)
    return function


def train(model, forward=None, optimizer=None, after_backward=lambda: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for step in range(4):
        optimizer.zero_grad()
        loss = (forward or model)(torch.randn(6, 4)).square().mean()
        if step == 2:
            torch.empty(0).mean().item()
        loss.backward()
        after_backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, [tensor.tolist() for tensor in model.state_dict().values()]


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


@program
def hooks_collect_and_count():
    global CALLS
    model, seen, by_name, count, CALLS = net(), [], {}, 0, 0

    def hook(module, args, out):
        global CALLS
        nonlocal count
        seen.append(out.sum().item())
        by_name[len(by_name)] = None
        count, CALLS = count + 1, CALLS + 1
        print("hook")

    model[0].register_forward_hook(hook)
    return train(model), seen, by_name, count, CALLS


@program
def hooks_keep_state_in_a_namespace_an_array_and_a_table():
    model, stats, counts, averages = net(), SimpleNamespace(calls=0), np.zeros(1), {}

    def count(module, args, out):
        stats.calls += 1
        counts[:] += 1
        logging.getLogger("hook").warning("called")

    def smooth(name, gradient):
        averages[name] = 0.9 * averages.get(name, 0) + gradient
        return averages[name]

    logging.getLogger("hook").handlers[:] = [logging.StreamHandler(sys.stdout)]
    model[0].register_forward_hook(count)
    model[0].weight.register_hook(functools.partial(smooth, "weight"))
    return train(model), stats, counts.tolist()


@program
def a_class_counts_its_calls():
    class WarmsUp(nn.Linear):
        calls = 0

        def forward(self, x):
            WarmsUp.calls += 1
            return super().forward(x) * WarmsUp.calls

    return train(WarmsUp(4, 1))


class Meter:
    def __init__(self):
        self.count = 0


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.meter, self.log, self.calls = nn.Linear(4, 4), Meter(), [], 0
        self.generator, self.own = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.register_buffer("replaced", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.meter.count += 1
        self.log.append(self.calls)
        noise = torch.randn(4, generator=self.generator) + self.own.random() + random.random() + np.random.rand()
        self.replaced = self.replaced + x.mean(0)
        return self.linear(x.mul_(self.calls).unsqueeze_(0) + noise + self.replaced)


@program
def a_module_keeps_state_of_every_kind():
    model = Restless()
    return train(model), model.calls, model.meter.count, model.log, random.random(), np.random.rand()


@program
def checkpoints_both_ways():
    first, second, third = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout()), net()

    def forward(x):
        return checkpoint(third, checkpoint(second, first(x), use_reentrant=True), use_reentrant=False)

    return train(nn.ModuleList([first, second, third]), forward)


@program
def freezes_and_hooks_its_parameters():
    model, calls = net(), []

    def forward(x):
        model[0].weight.requires_grad_(not model[0].weight.requires_grad)
        model[3].bias.register_hook(lambda gradient: gradient * 2)
        return model(x)

    return train(model, forward), len(model[3].bias._backward_hooks), model[0].weight.requires_grad, calls


@program
def edits_gradients_and_keeps_an_average():
    model = net()
    average, total = copy.deepcopy(model), torch.zeros(())

    def edit():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for own, mean in zip(model.parameters(), average.parameters(), strict=True):
            own.grad = own.grad + torch.randn_like(own) * 1e-3
            mean.data.lerp_(own.data, 0.1)
            total.add_(own.grad.sum())

    return train(model, after_backward=edit), average[0].weight.tolist(), total.item()


@program
def sums_its_losses_with_their_graphs():
    model, total = net(), torch.zeros(())

    def forward(x):
        out = model(x)
        total.add_(out.mean())
        return out

    return train(model, forward), total.item()


@program
def runs_under_autocast_and_a_default_device():
    model = net()
    with torch.device("cpu"), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        return train(model, lambda x: model(x).float())


@program
def transforms_a_functional_call():
    model = nn.Linear(4, 1)

    def forward(x):
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, doubled, (x,)) + torch.func.vmap(model)(x)

    return train(model, forward)


@program
def has_sparse_gradients_and_a_scripted_part():
    table, head = nn.Embedding(9, 4, sparse=True), torch.jit.script(net())
    model = nn.ModuleList([table, head])
    return train(model, lambda x: head(x + table(torch.arange(6))), torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("run", PROGRAMS)
def test_a_replay_changes_nothing(run, path, capsys):
    def outcome():
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        return run(), torch.rand(1).item(), capsys.readouterr()

    plain = outcome()
    with recorder.Recorder(path, watch=True):
        watched = outcome()

    assert watched == plain
    found = analyse(path)
    assert (step_numbers(path), found.verdict, len(found.noticed)) == ([2], "clean", 1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_bad_step_that_is_continued_is_the_unwatched_one(scaled, fused, path):
    def outcome():
        training = Training(scaled=scaled, fused=fused)
        return str([training.step(each) for each in batches(8, bad=[5], micro_batches=2)]), training.everything()

    plain = outcome()
    with recorder.Recorder(path, watch=True):
        assert outcome() == plain
    found = analyse(path)
    assert (found.culprit.op.step, found.data.micro_batch, found.gaps) == (5, 1, ())
    assert "# culprit" in found.culprit.op.location.code


def test_a_healthy_step_that_would_advance_an_iterator_is_not_replayed(path):
    model = net()
    model.counter = itertools.count()
    model.register_forward_hook(lambda module, args, out: out * next(module.counter))
    with recorder.Recorder(path, watch=True):
        train(model)
    assert next(model.counter) == 4
    assert "uses a `count`" in analyse(path).gaps[0]


def test_compiled_code_is_compiled_as_often_as_unwatched(path):
    def graphs_compiled(watch):
        torch._dynamo.reset()
        graphs, model = [], net()

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        before = torch.compile(lambda x: model(x).exp(), backend=backend, fullgraph=True)
        with recorder.Recorder(path, watch=True, overwrite=True) if watch else torch.enable_grad():
            within = torch.compile(nn.Linear(1, 1), backend=backend, fullgraph=True)
            train(model, lambda x: within(before(x)))
        return len(graphs)

    assert graphs_compiled(watch=True) == graphs_compiled(watch=False) == 2
    assert analyse(path).verdict == "clean"


def test_nothing_is_left_on_torch(path):
    owners = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.Tensor, torch.nn.utils)
    train(net())
    before, threads = [dict(vars(owner)) for owner in owners], threading.active_count()
    with pytest.raises(KeyError), recorder.Recorder(path, watch=True):
        train(net())
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert (torch._C._len_torch_function_stack(), threading.active_count()) == (0, threads)


def test_a_deleted_model_is_freed_before_the_next_is_built(path):
    with recorder.Recorder(path, watch=True):
        model = net()
        train(model)
        weight = weakref.ref(model[0].weight.untyped_storage())
        del model
        nn.Linear(1, 1)
        gc.collect()
        assert weight() is None


def test_ctrl_c_in_a_replay_reaches_the_program_once_all_is_put_back(path, request):
    class Interrupted(nn.BatchNorm1d):
        def forward(self, x):
            out = super().forward(x)
            if threading.get_ident() != threading.main_thread().ident:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                for _ in range(100_000):
                    out = out + 1
            return out

    model = Interrupted(4)
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with pytest.raises(KeyboardInterrupt), recorder.Recorder(path, watch=True):
        train(model)
    assert model.num_batches_tracked == 3
    assert model.weight.grad is not None
