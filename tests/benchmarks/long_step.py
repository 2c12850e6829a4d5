"""Times the analyzer on single steps that are long or wide, at a usual size and at ten times that.

python -m tests.benchmarks.long_step
"""

import tempfile
import time
from pathlib import Path

import torch

import analyzer
import recorder


def in_place_writes(count):
    weight = torch.ones(4, requires_grad=True)
    total = (-weight).sqrt().sum().detach()
    for _ in range(count):
        total += 1.0
    return total


def unrolled_steps(count):
    cell, hidden, batch = torch.nn.RNNCell(16, 16), None, (-torch.ones(4, 16)).sqrt()
    for _ in range(count):
        hidden = cell(batch, hidden)
    hidden.sum().backward()


def parameters_with_nan_gradients(count):
    model = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(count // 2))
    x = (-torch.ones(2, 4)).sqrt()
    for layer in model:
        x = x + layer(x)
    x.square().mean().backward()


def measure(step, count, analysis, path):
    start = time.process_time()
    recorder.record(lambda: step(count), path, overwrite=True)
    recorded = time.process_time()
    with analyzer.open(path) as run:
        getattr(run, analysis)()
    seconds = time.process_time() - recorded
    print(f"{analysis}, {count:,} {step.__name__}: {seconds:.2f} s, {seconds / (recorded - start):.2f} of recording it")


if __name__ == "__main__":
    cases = [(in_place_writes, 6000, "first_bad"), (unrolled_steps, 500, "first_bad")]
    with tempfile.TemporaryDirectory() as folder:
        for step, count, analysis in [*cases, (parameters_with_nan_gradients, 400, "grads")]:
            for size in (2, count, 10 * count):  # the first loads the code
                measure(step, size, analysis, Path(folder, "run.h5"))
