"""Whether memory under `keep_last` stays level in a long run: `python -m tests.benchmarks.memory_with_nans`.

Method: each loop runs in a process of its own for 40,000 iterations. The figures are the resident set and the time per
iteration, after 4,000, after 20,000 and at the end. Needs Linux.
"""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import recorder
from tests.benchmarks.memory import status_megabytes

ITERATIONS = 40_000
LOOPS = ("mask and nan metric", "ruined", "skips every batch")


def iterate(kind, model, optimizer, number):
    x = torch.randn(8, 8).masked_fill(torch.eye(8, dtype=torch.bool), -math.inf).softmax(-1)
    out = model(x / (kind == LOOPS[0] or number < 10) * (kind == LOOPS[0] or number < 10))
    out.detach()[out > 100].mean().item()
    loss = out.square().mean()
    if kind != "skips every batch" or loss.isfinite():
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def measure(kind):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    figures, start, done = [], time.perf_counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        with recorder.Recorder(path := Path(folder, "run.h5"), keep_last=3):
            for stop in (ITERATIONS // 10, ITERATIONS // 2, ITERATIONS):
                for number in range(done, stop):
                    iterate(kind, model, optimizer, number)
                milliseconds = (time.perf_counter() - start) / (stop - done) * 1000
                figures.append(f"{status_megabytes('VmRSS'):7.1f} MB {milliseconds:5.2f} ms")
                start, done = time.perf_counter(), stop
        print(f"{kind:22}", *figures, f"{path.stat().st_size / 1024:8.0f} KiB")


if __name__ == "__main__":
    for kind in LOOPS:
        program = f"from tests.benchmarks.memory_with_nans import measure; measure({kind!r})"
        subprocess.run([sys.executable, "-c", program], stderr=subprocess.DEVNULL, check=True)
