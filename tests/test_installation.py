"""The package works outside the checkout, also when it was built with no compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support import ROOT

PROGRAM = """
import sys, torch, recorder, analyzer
assert recorder.__file__.startswith(sys.path[1]), recorder.__file__
for _ in range(2):
    recorder.record(lambda: (torch.ones(2) / 0).sum(), "run.h5")
print(analyzer.open("run.h5").first_bad().culprit.cause)
"""


def build_and_unpack(folder, environment):
    source = folder / "source"
    for package in ("recorder", "analyzer"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, env=environment)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel_built_from_the_sdist_records_and_analyses(tmp_path, has_compiler):
    environment = {name: text for name, text in os.environ.items() if not name.startswith("NANANALYZE")}
    site = build_and_unpack(tmp_path, environment | ({"CFLAGS": "-O0"} if has_compiler else {"CC": "false"}))

    # -S leaves out the editable install of the checkout, whose compiled modules would otherwise be found.
    environment["PYTHONPATH"] = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.stdout == "division-by-zero\n", done.stderr
    assert done.stderr.count("slower") == (0 if has_compiler else 1)
    assert (site / "analyzer/render/report/report.html").exists()
