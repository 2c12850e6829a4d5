"""Bytes per op of a sealed trace, saved tensors aside: python -m tests.benchmarks.size [STEPS]"""

import sys
import tempfile
from pathlib import Path

import h5py

import recorder
from tests.benchmarks import workloads

TENSORS = ("note_data",)
PARTS_SHOWN = 3


def measure(workload, steps, path):
    step, _, _ = workload()
    step()  # the first one makes the optimizer's state
    recorder.record(step, path, steps=steps)
    with h5py.File(path) as file:
        parts = {name: dataset.id.get_storage_size() for name, dataset in file.items()}
        ops = len(file["ops"])
    size = path.stat().st_size - sum(parts.pop(name) for name in TENSORS)
    largest = sorted(parts, key=parts.get, reverse=True)[:PARTS_SHOWN]
    shares = ", ".join(f"{name} {parts[name] / ops:.1f}" for name in largest)
    print(f"{workload.__name__:7}{steps:4} steps {ops:8,} ops {size / ops:6.1f} bytes per op ({shares})")


def main():
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    with tempfile.TemporaryDirectory() as folder:
        for workload in (workloads.mlp, workloads.gpt, workloads.resnet):
            measure(workload, steps, Path(folder, f"{workload.__name__}.h5"))


if __name__ == "__main__":
    main()
