"""What `watch=True` costs beside the plain step, and whether memory and file stay bounded in a long run.

python -m tests.benchmarks.always_on [time] [host] [long] [history]
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import torch

import recorder
from recorder.options import Options
from recorder.sink import Sink
from recorder.tracefile.strings import Strings
from recorder.watching import measuring
from recorder.watching.history import History
from tests.benchmarks import workloads
from tests.benchmarks.watch import interval_of_median, resident_megabytes, seconds

WARM_UP = 3  # steps after each start, which meet the model and its call sites


def tiny_gpt():
    """Twelve layers whose tensors cost nothing, as on a GPU that waits for the host."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=12, n_embd=8, n_head=2, vocab_size=16, n_positions=4, bos_token_id=0, eos_token_id=0)
    model, x = GPT2LMHeadModel(config), torch.randint(16, (1, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        model(x, labels=x).loss.backward()
        optimizer.step()

    return (step,)


def pairs_of(step, path, rounds, steps):
    """Plain and watched stretches take turns, in changing order. A plain one has no hook or patch on it."""

    def plain():
        return [seconds(step) for _ in range(WARM_UP + steps)][WARM_UP:]

    def watched():
        with recorder.Recorder(path, watch=True, overwrite=True):
            return plain()

    for number in range(rounds):
        taken = {run: run() for run in ((plain, watched) if number % 2 else (watched, plain))}
        yield statistics.median(taken[plain]), statistics.median(taken[watched])


def report(label, samples, form):
    low, high = interval_of_median(samples)
    print(
        f"{label} = {statistics.median(samples):{form}} (95%: {low:{form}} to {high:{form}}, of {len(samples)} pairs)"
    )


def waits_per_step(step, path):
    """`collect` is the only place that waits for a device."""
    collect, calls = measuring.collect, []
    with recorder.Recorder(path, watch=True, overwrite=True):
        step()
        measuring.collect = lambda readings: calls.append(None) or collect(readings)
        for _ in range(10):
            step()
        measuring.collect = collect
    return len(calls) / 10


def long_run(path, steps):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(2)))
    optimizer, largest = torch.optim.SGD(model.parameters(), 1e-6), 0
    with recorder.Recorder(path, watch=True, overwrite=True):
        for number in range(1, steps + 1):
            optimizer.zero_grad()
            model(torch.rand(4)).sum().backward()
            optimizer.step()
            largest = max(largest, path.stat().st_size) if number % 1000 == 0 else largest
            if number in (steps // 10, steps):
                print(f"after {number:,} steps: {resident_megabytes():.1f} MB resident, file at most {largest:,} bytes")
    print(f"sealed: {path.stat().st_size:,} bytes")


def long_history(path):
    """The one part of a healthy run that grows, at GPT-2's 148 parameters and a save after every tenth step."""
    sink = Sink(path, Strings(), Options(overwrite=True))
    history, names, largest = History(sink, math.inf), [f"layer{place}.weight" for place in range(148)], 0
    rows = [dict(zip(names, row, strict=True)) for row in torch.rand(1009, 148).tolist()]
    for step in range(1, 1_000_001):
        history.add(step, 1 / step, rows[step % len(rows)])
        if step % 10 == 0:
            history.save()
            largest = max(largest, path.stat().st_size)
        if step in (100_000, 1_000_000):
            print(f"after {step:,} steps: {resident_megabytes():.1f} MB resident, file at most {largest:,} bytes")
    history.settle()
    sink.close()
    print(f"sealed: {path.stat().st_size:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "host"])
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--workloads", nargs="+", default=["mlp", "gpt", "resnet"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.h5"
        for name in arguments.workloads if "time" in arguments.parts else ():
            pairs = pairs_of(getattr(workloads, name)()[0], path, arguments.pairs, 30 if name == "mlp" else 3)
            report(f"{name}: watched / plain", [watched / plain for plain, watched in pairs], ".3f")
        if "host" in arguments.parts:
            pairs = list(pairs_of(step := tiny_gpt()[0], path, arguments.pairs, 10))
            report("12 tiny layers: added ms", [1000 * (watched - plain) for plain, watched in pairs], ".2f")
            print(f"its plain step takes {1000 * statistics.median(plain for plain, _ in pairs):.1f} ms")
            print(f"waits for the device per step: {waits_per_step(step, path):g}")
        if "long" in arguments.parts:
            long_run(path, arguments.steps)
        if "history" in arguments.parts:
            long_history(path)


if __name__ == "__main__":
    main()
