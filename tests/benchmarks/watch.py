"""What `watch` costs beside the plain step, and whether memory stays flat in a long run.

python -m tests.benchmarks.watch [time] [memory]
"""

import argparse
import gc
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch

import recorder
from tests.benchmarks import workloads

EARLY, LATE = 2_000, 20_000


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def interval_of_median(samples):
    """The ranks that hold the true median 95 times in 100, whatever the shape of the noise."""
    ordered = sorted(samples)
    rank = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[rank], ordered[-1 - rank]


def time_ratio(name, path, pairs):
    """Plain and watched steps take turns, in changing order, so that both meet the same noise."""
    step, model, optimizer = getattr(workloads, name)()
    ratios, added, inner = [], [], []

    def timed_step():
        start = time.process_time()
        loss = step()
        inner.append(time.process_time() - start)
        return loss

    with recorder.watch(timed_step, path, state=[model, optimizer], overwrite=True) as watched:
        watched()
        for pair in range(pairs):
            taken = {run: seconds(run) for run in ((step, watched) if pair % 2 else (watched, step))}
            ratios.append(taken[watched] / taken[step])
            added.append((taken[watched] - inner[-1]) / inner[-1])
    low, high = interval_of_median(ratios)
    print(
        f"{name}: watch / plain = {statistics.median(ratios):.3f} (95%: {low:.3f} to {high:.3f}, of {pairs} pairs); "
        f"{statistics.median(added):.1%} is spent before and after the step function"
    )


def resident_megabytes():
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def memory_growth(label, run_step):
    sizes = {}
    for number in range(1, LATE + 1):
        run_step()
        if number in (EARLY, LATE):
            sizes[number] = resident_megabytes()
    print(f"{label}: {sizes[EARLY]:.1f} MB after {EARLY:,} steps, {sizes[LATE]:.1f} MB after {LATE:,}", end="")


def memory(path):
    model = torch.nn.Linear(8, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        model(torch.rand(8)).backward()
        optimizer.step()

    with recorder.watch(step, path, state=[model, optimizer], overwrite=True) as watched:
        memory_growth("watch", watched)
    print(f"; file {path.stat().st_size:,} bytes")
    with recorder.Recorder(path, keep_last=3, overwrite=True):
        memory_growth("keep_last=3", step)
    print(f"; file {path.stat().st_size:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--workloads", nargs="+", default=["mlp", "gpt", "resnet"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.h5"
        if "memory" in arguments.parts:
            memory(path)
        if "time" in arguments.parts:
            for name in arguments.workloads:
                time_ratio(name, path, arguments.pairs)


if __name__ == "__main__":
    main()
