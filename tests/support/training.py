"""A small training run with everything that a rewind must restore, and ways to read what it leaves."""

import json
import random

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn

from analyzer.commands import main
from analyzer.reading.trace import Trace


class Training:
    def __init__(self, *, scaled=False, fused=False):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2, fused=fused)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=5, enabled=scaled)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.state = [self.model, self.optimizer, self.scaler, self.scheduler]

    def step(self, micro_batches):
        total = 0.0
        for amounts in micro_batches:
            features = amounts.log()  # culprit
            with torch.autocast("cpu", torch.float16, enabled=self.scaler.is_enabled()):
                prediction = self.model(features + 0.01 * (random.random() + np.random.rand()))
            loss = (prediction.float() - 1).square().mean()
            self.scaler.scale(loss).backward()
            total += loss.item()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return total

    def everything(self):
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        tensors = [*self.model.state_dict().values(), *moments, torch.get_rng_state()]
        settings = self.scaler.state_dict(), self.scheduler.state_dict(), self.optimizer.param_groups[0]["lr"]
        return [tensor.numpy().tobytes() for tensor in tensors], settings, random.getstate()

    def is_finite(self):
        return all(tensor.isfinite().all() for tensor in self.model.state_dict().values())


def batches(count, bad=(), micro_batches=1):
    generator = torch.Generator().manual_seed(1)
    data = [[torch.rand(6, 4, generator=generator) + 0.5 for _ in range(micro_batches)] for _ in range(count)]
    for step in bad:
        data[step][-1][2, 1] = -1.0
    return data


def analyze(*arguments):
    return json.loads(CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def step_numbers(path):
    with Trace(path) as trace:
        return [step.number for step in trace.steps()]


def notes(path, kind):
    with Trace(path) as trace:
        return [note.facts for note in trace.notes(kind)]


def hooks():
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return (
        len(_global_optimizer_pre_hooks),
        len(_global_optimizer_post_hooks),
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.scale,
        torch.amp.GradScaler.update,
        torch._C._len_torch_dispatch_stack(),
        torch._dynamo.eval_frame._stance.stance,
    )
