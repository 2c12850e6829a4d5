"""What recording adds to peak memory: `python -m tests.benchmarks.memory [WORKLOAD ...]`. Needs Linux.

Method: each workload runs in a process of its own, plain and then recorded with default options, sealing included.
The figures are peaks of the resident set. Large blocks go straight back to the system when they are freed, so that
the allocator's luck does not drown the difference. The last column compares the end of a recording with its middle.
"""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

STEPS = {"mlp": 1000, "gpt": 6, "resnet": 6}


def status_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name):
    from tests.benchmarks import workloads

    step, steps = getattr(workloads, name)()[0], STEPS[name]
    for _ in range(3):
        step()
    plain = status_megabytes("VmHWM")

    import recorder

    warnings.filterwarnings("error", message="nananalyze")
    resident = []
    with tempfile.TemporaryDirectory() as folder, recorder.Recorder(Path(folder, "run.h5")) as recording:
        for _ in range(2):
            for _ in range(steps // 2):
                with recording.step():
                    step()
            resident.append(status_megabytes("VmRSS"))
    recorded, growth = status_megabytes("VmHWM"), resident[1] - resident[0]
    print(f"{name:8}{steps:6}{plain:11.0f}{recorded:14.0f}{recorded / plain - 1:8.1%}{growth:+19.2f}")


def main(names):
    if unknown := set(names) - set(STEPS):
        sys.exit(f"unknown workload: {', '.join(unknown)}")
    print(f"{'':8}{'steps':>6}{'plain, MB':>11}{'recorded, MB':>14}{'added':>8}{'second half, MB':>19}", flush=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    for name in names or STEPS:
        program = f"from tests.benchmarks.memory import measure; measure({name!r})"
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
