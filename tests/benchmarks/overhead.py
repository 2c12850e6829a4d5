"""What recording costs, as step time over the plain step's: `python -m tests.benchmarks.overhead [WORKLOAD ...]`.

Method: one thread and default options. A round runs plain steps, one whole recording, plain steps again, and then
`detect_anomaly` and `DebugMode`. The recording's time runs from opening the file to the end of sealing, its slower
first step included, and is divided by its steps. Each figure is the median over the rounds of a ratio within one round.
Two steps before the first round, which pay for imports and warm the allocator, are left out. It takes a few minutes.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.utils._debug_mode import DebugMode

import recorder
from tests.benchmarks import workloads

STEPS_PER_RECORDING = {"mlp": 100, "gpt": 20, "resnet": 20}


def plain(step, steps):
    for _ in range(steps):
        step()


def recorded(step, steps):
    with tempfile.TemporaryDirectory() as folder:
        recorder.record(step, Path(folder, "run.h5"), steps=steps)


def detect_anomaly(step, steps):
    with torch.autograd.set_detect_anomaly(True):
        plain(step, steps)


def debug_mode(step, steps):
    for _ in range(steps):
        with DebugMode(record_stack_trace=True), DebugMode.log_tensor_hashes():
            step()


def one_round(step, steps, clock):
    def seconds_per_step(contender, count):
        count = max(count, 1)
        start = clock()
        contender(step, count)
        return (clock() - start) / count

    before = seconds_per_step(plain, steps // 5)
    ours = seconds_per_step(recorded, steps)
    base = (before + seconds_per_step(plain, steps // 5)) / 2
    others = seconds_per_step(detect_anomaly, steps // 10), seconds_per_step(debug_mode, steps // 32)
    return base * 1e3, ours / base, *(seconds / base for seconds in others)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(STEPS_PER_RECORDING))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="steps per recording")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine, but blind to the disk")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(STEPS_PER_RECORDING):
        parser.error(f"unknown workload: {', '.join(unknown)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message="nananalyze")  # a recording with a gap would be quicker than a whole one
    clock = time.process_time if options.cpu_time else time.perf_counter

    print(f"{'':8}{'steps':>6}{'plain, ms':>11}{'recorder':>10}{'(range)':>16}{'detect_anomaly':>16}{'DebugMode':>11}")
    for name in options.workloads or STEPS_PER_RECORDING:
        step, steps = getattr(workloads, name)()[0], options.steps or STEPS_PER_RECORDING[name]
        recorded(step, 1)
        debug_mode(step, 1)
        columns = list(zip(*(one_round(step, steps, clock) for _ in range(options.rounds)), strict=True))
        base, ours, anomaly, debug = map(statistics.median, columns)
        spread = f"({min(columns[1]):.2f} to {max(columns[1]):.2f})"
        print(f"{name:8}{steps:6}{base:11.1f}{ours:10.2f}{spread:>16}{anomaly:16.2f}{debug:11.2f}", flush=True)


if __name__ == "__main__":
    main()
