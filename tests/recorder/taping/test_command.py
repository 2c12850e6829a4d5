"""`nananalyze run`, in real processes."""

import signal

import pytest

from tests.support.processes import answer, python, start_python

TRAINS = """
import sys, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
def step(x=1.0):
    model(torch.full((2,), x).log()).backward()
    optimizer.step()
"""
RUN = ("-m", "nananalyze", "run", "--watch")


def test_a_killed_run_keeps_its_history(tmp_path):
    loop = "for _ in range(5): step()\ntime.sleep(2.1)\nstep(); step()\nprint('ready', flush=True)\ntime.sleep(60)"
    (tmp_path / "train.py").write_text(TRAINS + loop)
    with start_python(tmp_path, *RUN, "train.py") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGKILL)
    assert [point["step"] for point in answer("timeline", tmp_path / "run.h5")["points"]][:5] == list(range(5))


@pytest.mark.parametrize("files", [["recorder.py", "analyzer.py"], ["recorder/__init__.py", "recorder/options.py"]])
def test_a_project_keeps_its_own_modules_of_our_names(files, tmp_path):
    names = [file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files]
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("OWNER = 'project'\n")
    shows = [f"import {name}\nprint({name}.OWNER)\n" for name in names]
    (tmp_path / "train.py").write_text(f"{shows[0]}{TRAINS}{shows[1]}step(); step(-1.0)\nsys.exit(3)")

    done = python(tmp_path, *RUN, "train.py")

    assert (done.returncode, done.stdout) == (3, "project\nproject\n")
    assert "born in step 1" in python(tmp_path, "-m", "nananalyze", "first-bad", "run.h5").stdout
    stack = answer("first-bad", tmp_path / "run.h5")["culprit"]["stack"]
    assert [frame["function"] for frame in stack if "runpy" not in frame["file"]] == ["<module>", "step"]


def test_help_lists_it(tmp_path):
    assert "run        Run a script" in python(tmp_path, "-m", "nananalyze", "--help").stdout
