"""Times `nananalyze --help`, and `first-bad` on a million ops and on ten million.

python -m tests.benchmarks.first_bad_scale

A real step of a small masked transformer is repeated, and a step that overflows comes last, so all of it is read.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.schema import STEP_TABLES
from recorder.tracefile.seal import seal
from tests.benchmarks.repeated import read_steps, run_command


def record_steps(trace):
    import torch

    import recorder

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32)
    model, x = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), torch.randn(8, 2, 16)
    optimizer, gains = torch.optim.Adam(model.parameters()), iter([1.0, 1.0, 1000.0])

    def step():
        optimizer.zero_grad()
        loss = (model(x, torch.full((8, 8), -torch.inf).triu(1)) * next(gains)).exp().mean()
        loss.backward()
        optimizer.step()
        return loss

    recorder.record(step, trace, steps=3)


def write_long(recorded, trace, ops):
    header, strings, (_, healthy, bad) = recorded
    count = ops * STEP_TABLES["ops"].itemsize // healthy["ops"].nbytes
    writer = JournalWriter(trace, header, overwrite=True)
    writer.write_strings(strings)
    healthy_rows, bad_rows = ({name: rows.tobytes() for name, rows in step.items()} for step in (healthy, bad))
    for number in range(count + 1):
        writer.write_rows(number, healthy_rows if number < count else bad_rows)
        writer.commit(number, 0)
    writer.close()
    seal(trace)
    return count


def main(folder):
    subprocess.run([sys.executable, "-m", __spec__.name, folder / "short.h5"], check=True)  # keeps torch out of here
    print(f"--help: {min(run_command('--help').seconds for _ in range(5)):.2f} s")
    for ops in (1_000_000, 10_000_000):
        bad_step = write_long(read_steps(folder / "short.h5"), folder / "long.h5", ops)
        done = run_command("first-bad", folder / "long.h5", "--json")
        culprit = done.answer["culprit"]
        assert (culprit["op"], culprit["step"]) == ("aten.exp.default", bad_step)
        print(f"first-bad on {done.answer['ops']:,} ops: {done.seconds:.2f} s, {done.peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        record_steps(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
