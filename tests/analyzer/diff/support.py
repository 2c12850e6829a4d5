"""Records pairs of small runs and compares them."""

import torch
from click.testing import CliRunner
from torch import nn

import recorder
from analyzer.commands import main
from analyzer.findings.diff import diff
from analyzer.reading.run import Run

PAIRS = {}


def pair(verdict, reason=None, phase=None, step=0, steps=2):
    """Registers `build(changed)`. A line marked `# culprit` in it must be named."""

    def register(build):
        PAIRS[build.__name__] = build, {"verdict": verdict, "reason": reason, "phase": phase, "step": step}, steps
        return build

    return register


def record_pair(build, folder, steps=2, seed=0, **options):
    paths = folder / "a.h5", folder / "b.h5"
    for path, changed in zip(paths, (False, True), strict=True):
        torch.manual_seed(seed)
        recorder.record(build(changed), path, steps=steps, **options)
    return paths


def compare(*paths, **options):
    with Run(paths[:1]) as a, Run(paths[1:]) as b:
        return diff(a, b, **options)


def run_diff(*arguments):
    return CliRunner().invoke(main, ["diff", *map(str, arguments)])


def train(model, loss_of, optimizer=None, dtype=None, before_update=None):
    """A training step, under autocast if `dtype` is given."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=dtype or torch.bfloat16, enabled=bool(dtype)):
            loss = loss_of()
        loss.backward()
        if before_update:
            before_update()
        optimizer.step()
        return loss

    return step


def around(middle, dtype=None, rows=32, optimizer=None):
    """A training step with `middle` between two linear layers; it gets and returns [rows, 32]."""
    model = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 4)])
    x, y = torch.randn(rows, 16), torch.randn(rows, 4)

    def loss_of():
        return (model[1](middle(model[0](x))).float() - y).square().mean()

    return train(model, loss_of, optimizer and optimizer(model.parameters()), dtype)


def bf16(changed):
    return torch.bfloat16 if changed else None
