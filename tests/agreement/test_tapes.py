"""What passes outside torch's functions and modules: a watched run must answer as a full recording does."""

import argparse
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.scripts import run_recorded

PROGRAMS = []
pytestmark = [
    pytest.mark.filterwarnings("ignore", "error::recorder.RecorderWarning"),
    pytest.mark.without_pytest_frames,
]


def program(verdict, samples=()):
    return lambda function: PROGRAMS.append(pytest.param(function, verdict, samples, id=function.__name__))


def train(model, loader, prepare):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in loader:
        optimizer.zero_grad()
        model(prepare(x)).square().mean().backward()
        optimizer.step()


@program("bad", (19,))
def goes_through_numpy(model, loader):
    train(model, loader, lambda x: torch.from_numpy(np.flip(x.log().numpy(), 1).copy()))


@program("bad", (19,))
def goes_through_item(model, loader):
    train(model, loader, lambda x: x - x.log().mean().item())


@program("clean")
def is_mended_through_numpy(model, loader):
    def prepare(x):
        np.nan_to_num((logs := x.log()).numpy(), copy=False)
        return logs

    train(model, loader, prepare)


@program("bad", (19,))
def calls_a_scripted_function(model, loader):
    train(model, loader, torch.jit.trace(lambda x: x.log(), torch.ones(8, 4)))


@program("bad", (19,))
def reads_its_predictions_at_the_end(model, loader):
    with torch.inference_mode():
        torch.cat([model(x.log()) for x in loader]).mean().item()


@program("bad")
def adapts_to_two_tasks_in_each_update(model, loader):
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4)
    for step in range(3):
        for _ in range(2):
            weights = dict(model.named_parameters())
            gradients = torch.autograd.grad(model(x).square(), list(weights.values()), create_graph=True)
            weights = {name: weights[name] - 0.01 * each for name, each in zip(weights, gradients, strict=True)}
            (torch.func.functional_call(model, weights, x) / (2 - step)).backward()
        optimizer.step()


@program("bad")
def anneals_a_setting_before_the_update(model, loader):
    model.args = argparse.Namespace(temperature=1.0)
    model.register_forward_hook(lambda module, args, out: out / module.args.temperature)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in loader:
        model(x).mean().backward()
        model.args.temperature -= 0.5
        optimizer.step()


@program("clean")
def updates_inside_the_backward_pass(model, loader):
    optimizers = {each: torch.optim.SGD([each], 0.01) for each in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda each: optimizers[each].step())
    for x in loader:
        loss = (out := model(x)).square().mean()
        out.detach()[:0].mean().item()
        loss.backward()


@program("inconclusive")
def trains_on_another_thread(model, loader):
    model(torch.ones(4))
    (thread := threading.Thread(target=train, args=(model, loader, torch.log))).start()
    thread.join()


@pytest.mark.parametrize(("run", "verdict", "samples"), PROGRAMS)
def test_a_tape_agrees_with_a_full_recording(run, verdict, samples, tmp_path):
    def answer(**options):
        torch.manual_seed(0)
        model, rows = nn.Linear(4, 1), torch.rand(32, 4) + 0.1
        rows[19, 0] = -1
        found = run_recorded(lambda: run(model, DataLoader(rows, 8)), tmp_path / "run.h5", **options)
        op = found.culprit and found.culprit.op
        return found.verdict, found.samples, found.gaps, op and (op.step, op.location, found.culprit.cause)

    recorded = answer()
    assert recorded[:2] == (verdict, samples)
    assert answer(watch=True) == recorded
