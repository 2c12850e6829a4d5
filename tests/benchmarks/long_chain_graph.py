"""Draws a chain of 100,000 autograd nodes, and compares the times with those of a chain a tenth as long.

python -m tests.benchmarks.long_chain_graph
"""

import tempfile
import time
from pathlib import Path

import torch
from click.testing import CliRunner

import recorder
from analyzer.commands import main

LENGTH = 100_000
COMMANDS = {  # and the exit status that each should have
    "graph -o g.svg": 0,
    "graph --backward -o g.svg": 0,
    "graph --backward --full -o g.svg": 2,
    "report -o r.html": 0,
}


def record_chain(length, trace):
    def step():
        # A list frees its last item first. Freed from its end alone, a chain whose nodes Python has seen
        # overflows the C stack inside torch.
        chain = [torch.ones(2, requires_grad=True)]
        for _ in range(length):
            chain.append(chain[-1].neg())
        chain[-1].sum().backward()

    recorder.record(step, trace)
    return trace


def seconds_for(command, trace):
    *arguments, output = command.split()
    start = time.perf_counter()
    result = CliRunner().invoke(main, [*arguments, str(trace.parent / output), str(trace)])
    assert result.exit_code == COMMANDS[command], result.output
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        traces = [record_chain(length, Path(scratch, f"{length}.h5")) for length in (LENGTH // 10, LENGTH)]
        for command in COMMANDS:
            short, long = (seconds_for(command, trace) for trace in traces)
            print(f"{command:34} {long:6.2f} s, {long / short:4.1f} times the short chain's")
        print(f"the report has {Path(scratch, 'r.html').stat().st_size / 1e6:.2f} MB")
