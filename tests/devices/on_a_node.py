"""`make test-gpu`: the benchmark and then the device tests, on a node's own Python and torch and with no network.

What the node lacks is installed from `wheels/` into `build/node`, so its own packages stay as they are.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build" / "node"
MOST_WORKERS = 12


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, **options)


def install_what_is_missing():
    """pip's `--target` would install everything again, also a NumPy that the node's torch may not work with."""
    install = "-m", "pip", "install", "-q", "--no-index", "--find-links", "wheels"
    wanted = "-r", "tests/devices/requirements.txt"
    plan = python(*install, "--dry-run", "--report", "-", *wanted, stdout=subprocess.PIPE)
    if plan.returncode:
        sys.exit("run `make wheels` where there is a network, with this node's NODE_PYTHON, and copy wheels/ here")
    if wheels := [each["download_info"]["url"] for each in json.loads(plan.stdout)["install"]]:
        python(*install, "--no-deps", "--upgrade", "--target", PACKAGES, *wheels, check=True)


def main():
    if not torch.cuda.is_available():
        sys.exit(f"{sys.executable} has torch {torch.__version__}, which sees no CUDA device")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    os.environ |= {"NANANALYZE_REQUIRE_NATIVE": "1", "PYTHONUNBUFFERED": "1"}
    install_what_is_missing()
    python("setup.py", "-q", "build_ext", "--inplace", "--parallel", 2, check=True)
    benchmark = python("-m", "tests.benchmarks.gpu")
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    tests = python("-m", "pytest", "-q", "-rfs", "--tb=short", "-n", workers, "tests/devices")
    sys.exit(benchmark.returncode or tests.returncode)


if __name__ == "__main__":
    main()
