"""Times `nananalyze diff` on two traces of a million ops each, and of a quarter of that. Exits 1 over 10 s or 1 GB.

python tests/benchmarks/diff_scale.py

One real step is recorded and its rows are repeated, as many steps or as a single one. The second run has bfloat16
autocast and an extra op, so that no value is equal, the ops do not line up, and all of both traces is read.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import STEP_TABLES
from recorder.tracefile.seal import seal

OPS = 1_000_000
MOST_SECONDS, MOST_BYTES = 10, 1e9
COPIES_IN_A_PART = 50
# The columns that hold a row of another table of the same step.
REFERENCES = {
    "ops": {"node": "nodes"},
    "operands": {"value": "values"},
    "values": {"like": "values"},
    "summaries": {"value": "values"},
    "generators": {"op": "ops"},
    "nodes": {"forward_op": "ops", "leaf": "values"},
    "edges": {"node": "nodes", "target": "nodes"},
    "gradients": {"node": "nodes", "value": "values"},
    "marks": {"position": "ops", "value": "values"},
}


def record_step(trace, changed):
    import torch

    import recorder

    torch.manual_seed(0)
    layers, x = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(6)), torch.randn(8, 16)
    optimizer = torch.optim.Adam(layers.parameters())

    def step():
        hidden = x
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=changed):
            for layer in layers:
                hidden = hidden + layer(hidden).tanh()
        loss = (hidden * 1.0 if changed else hidden).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    recorder.record(step, trace)


def read_step(trace):
    with TraceFile(trace) as file:
        tables = {name: np.empty(file.rows(name), STEP_TABLES[name]) for name in (*REFERENCES, "scalars")}
        for name, rows in tables.items():
            for column in rows.dtype.names:
                rows[column] = file.column(name, column)
        return file.header, [(one, file.text(one)) for one in file.column("strings", "id").tolist()], tables


def copies_of(tables, numbers, one_step):
    part = {}
    for name, rows in tables.items():
        tiled, copy = np.tile(rows, len(numbers)), np.repeat(numbers, len(rows))
        for column, target in REFERENCES.get(name, {}).items() if one_step else ():
            tiled[column] += (tiled[column] >= 0) * copy * len(tables[target])
        if name == "values":
            tiled["storage"] += copy * (rows["storage"].max() + 1)
        part[name] = tiled.tobytes()
    return part


def repeat(step, trace, copies, one_step):
    header, strings, tables = step
    writer = JournalWriter(trace, header, overwrite=True)
    writer.write_strings(strings)
    stride = COPIES_IN_A_PART if one_step else 1
    for start in range(0, copies, stride):
        numbers = np.arange(start, min(start + stride, copies))
        writer.write_rows(0 if one_step else start, copies_of(tables, numbers, one_step))
        if not one_step or numbers[-1] == copies - 1:
            writer.commit(0 if one_step else start, 0)
    writer.close()
    seal(trace)


def measure(a, b):
    """The whole command, with Python's start-up: its answer, wall and CPU seconds, and peak memory."""
    command = [sys.executable, "-c", "from analyzer.commands import main; main()", "diff", a, b, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        answer = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return answer, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def main(folder):
    subprocess.run([sys.executable, __file__, folder], check=True)  # a child inherits its parent's peak memory
    steps, passed = [read_step(folder / f"{changed}.h5") for changed in (False, True)], True
    traces = folder / "a.h5", folder / "b.h5"
    for one_step in (False, True):
        times = []
        for ops in (OPS // 4, OPS):
            for step, trace in zip(steps, traces, strict=True):
                repeat(step, trace, -(-ops // len(steps[0][2]["ops"])), one_step)
            answer, seconds, cpu, peak = measure(*traces)
            times.append(cpu)
            extent = f"{answer['ops']:9,} ops in all, {answer['steps']:5,} steps"
            print(
                f"{extent}: {answer['verdict']} in {seconds:5.2f} s ({cpu:5.2f} of CPU), {peak / 1e6:4.0f} MB",
                flush=True,
            )
            passed &= answer["verdict"] == "close" and seconds < MOST_SECONDS and peak < MOST_BYTES
        print(f"four times the ops took {times[1] / times[0]:.1f} times the CPU")
    return passed


if __name__ == "__main__":
    if sys.argv[1:]:
        for changed in (False, True):
            record_step(Path(sys.argv[1], f"{changed}.h5"), changed)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not main(Path(scratch)))
