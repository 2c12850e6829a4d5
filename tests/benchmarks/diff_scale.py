"""Times `nananalyze diff` on two traces of a million ops each, and of a quarter of that. Exits 1 over 10 s or 1 GB.

python -m tests.benchmarks.diff_scale

One real step is recorded and its rows are repeated, as many steps or as a single one. The second run has bfloat16
autocast and an extra op, so that no value is equal, the ops do not line up, and all of both traces is read. Then it is
a port, with transposed weights and its activation written out, so that few ops have a partner; that has a fifth of
the ops and 30 s.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.seal import seal
from tests.benchmarks.repeated import read_steps, run_command

OPS = 1_000_000
MOST_BYTES = 1e9
VARIANTS = {"bfloat16": (OPS, 10), "port": (OPS // 5, 30)}  # how many ops, in how many seconds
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


def record_step(trace, variant):
    import torch

    import recorder

    torch.manual_seed(0)
    layers, x = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(6)), torch.randn(8, 16)
    changed = variant == "bfloat16"
    for layer in layers if variant == "port" else ():
        layer.weight.data = layer.weight.data.T.contiguous()
    optimizer = torch.optim.Adam(layers.parameters())

    def step():
        hidden = x
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=changed):
            for layer in layers:
                if variant == "port":
                    hidden = hidden + (2 * (2 * (hidden @ layer.weight + layer.bias)).sigmoid() - 1)
                else:
                    hidden = hidden + layer(hidden).tanh()
        loss = (hidden * 1.0 if changed else hidden).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    recorder.record(step, trace)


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
    header, strings, (recorded,) = step
    tables = {name: recorded[name] for name in (*REFERENCES, "scalars")}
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


def main(folder):
    subprocess.run([sys.executable, "-m", __spec__.name, folder], check=True)  # keeps torch out of here
    passed = [measure(folder, variant, *limits) for variant, limits in VARIANTS.items()]
    return all(passed)


def measure(folder, variant, most_ops, most_seconds):
    steps, passed = [read_steps(folder / f"{name}.h5") for name in ("plain", variant)], True
    traces = folder / "a.h5", folder / "b.h5"
    for one_step in (False, True):
        times = []
        for ops in (most_ops // 4, most_ops):
            for step, trace in zip(steps, traces, strict=True):
                repeat(step, trace, -(-ops // len(steps[0][2][0]["ops"])), one_step)
            done = run_command("diff", *traces, "--json")
            answer, seconds, peak = done.answer, done.seconds, done.peak_bytes
            times.append(seconds)
            extent = f"{variant}, {answer['ops']:9,} ops in all, {answer['steps']:5,} steps"
            print(f"{extent}: {answer['verdict']} in {seconds:5.2f} s, {peak / 1e6:4.0f} MB", flush=True)
            passed &= answer["verdict"] == "close" and seconds < most_seconds and peak < MOST_BYTES
        print(f"four times the ops took {times[1] / times[0]:.1f} times as long")
    return passed


if __name__ == "__main__":
    if sys.argv[1:]:
        for name in ("plain", *VARIANTS):
            record_step(Path(sys.argv[1], f"{name}.h5"), name)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not main(Path(scratch)))
