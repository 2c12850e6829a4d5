"""The command line takes what people type, and gives the answer of the plain spelling."""

import csv
import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import click
import h5py
import pytest
import torch
from rich.cells import cell_len
from torch import nn

import analyzer
import recorder
from recorder.launch.flags import parse
from tests.support import ROOT
from tests.support.commands import answer, error, run


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recorder.Recorder(path := tmp_path_factory.mktemp("run") / "run.h5", first_step=10, save_ops="addmm"):
        for step in range(80):
            optimizer.zero_grad()
            model(torch.randn(3, 4) * 1.2**step).square().mean().backward()
            optimizer.step()
        torch.empty(2).is_same_size(torch.ones(1))
    return path


@pytest.mark.parametrize(
    ("typed", "options"),
    [
        ("--max-bytes '1.5 GiB'", {"max_bytes": 3 << 29}),
        ("--max-bytes 1.5 GiB --tensor-budget=2 mb", {"max_bytes": 3 << 29, "tensor_budget": 2 << 20}),
        ("--max-bytes 1e9", {"max_bytes": 10**9}),
        ("--max-bytes 1,000,000,000B", {"max_bytes": 10**9}),
        ("--window 10-20", {"window": (10, 20)}),
        ("--window '1e3 .. 2_000'", {"window": (1000, 2000)}),
        ("--window 10-", {"window": (10, None)}),
        ("--on-bad RAISE", {"on_bad": "raise"}),
        ("--first-step 40,000 --every 1e2", {"first_step": 40_000, "every": 100}),
    ],
)
def test_the_launchers_flags(typed, options):
    request = parse(shlex.split(f"{typed} train.py --max-bytes 1 G"))
    assert (request.options, request.target, request.arguments) == (options, "train.py", ("--max-bytes", "1", "G"))


@pytest.mark.parametrize(
    ("typed", "says"),
    [("--max-bytes 1,5G", "not a size"), ("--every 1.000", "not a whole"), ("--window 10", "not a range")],
)
def test_what_is_ambiguous_is_refused(typed, says):
    with pytest.raises(click.UsageError, match=says):
        parse([*typed.split(), "train.py"])


def test_a_tilde_is_the_home_folder(trace, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse(["--output=~/run.h5", "train.py"]).output == tmp_path / "run.h5"
    for words in (["graph", "--output=~/a.dot"], ["report", "--output=~/b.html"], ["repair", "--output=~/c.h5"]):
        assert run(*words, trace).exit_code == 0
    first = answer("ops", trace, "--op", "addmm", "--limit", 1)["matches"][0]["id"]
    assert run("show", trace, first, "--save=~/d.npz").exit_code == 0
    assert sorted(os.listdir(tmp_path)) == ["a.dot", "b.html", "c.h5", "d.npz"]


@pytest.mark.parametrize(
    ("command", "typed", "plain"),
    [
        ("ops", "--step -1", "--step 89"),
        ("ops", "--step -3:-2", "--step 87:88"),
        ("ops", "--step 11-12 --phase BACKWARD --limit 1e1", "--step 11:12 --phase backward --limit 10"),
        ("grads", "--step -1", "--step 89"),
        ("graph", "--step -2", "--step 88"),
    ],
)
def test_the_analyzers_options(trace, command, typed, plain):
    assert answer(command, trace, *typed.split()) == answer(command, trace, *plain.split())


def test_a_step_before_the_first_is_named(trace):
    assert "no step -81 in the trace, which holds 80" in error("grads", trace, "--step", "-81")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_folder_may_hold_other_hdf5_files(trace, tmp_path, libver):
    with h5py.File(tmp_path / "data.h5", "w", libver=libver) as data:
        data["images"] = [1, 2]
    assert "some other HDF5 file" in error("first-bad", tmp_path)

    os.link(trace, tmp_path / "run.h5")
    assert answer("first-bad", tmp_path) == answer("first-bad", *tmp_path.iterdir()) == answer("first-bad", trace)
    (tmp_path / "ruined.h5").write_bytes(trace.read_bytes()[:1000])
    assert "ruined.h5 is truncated" in error("first-bad", tmp_path)


@pytest.mark.parametrize("words", ["first-bad {}", "first-bad --json {}", "ops --csv {}", "--help", "info missing.h5"])
def test_a_closed_pipe_is_no_finding(trace, words):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nananalyze", *words.format(trace).split()]
    status = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert status == 2


@pytest.mark.parametrize("columns", [40, 70])
def test_plots_fit_a_narrow_terminal(trace, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    first = answer("ops", trace, "--op", "addmm", "--limit", 1)["matches"][0]["id"]
    for words in (["timeline", trace], ["grads", trace], ["show", trace, first]):
        drawn = [line for line in run(*words).stdout.splitlines() if "█" in line or "▁" in line]
        assert drawn or (columns == 40 and words[0] != "timeline")
        assert max(map(cell_len, drawn), default=0) <= columns


def test_each_csv_row_is_an_output_of_an_op(trace):
    rows = list(csv.DictReader(io.StringIO(run("ops", trace, "--csv", "--step", "88:").stdout)))
    with analyzer.open(trace) as opened:
        outputs = [(op, value) for op in opened.ops(steps="88:") for value in op.outputs or [None]]

    assert len(rows) == len(outputs) and None in dict(map(reversed, outputs))
    for row, (op, value) in zip(rows, outputs, strict=True):
        assert (row["id"], row["op"], row["node"], row["module"]) == (op.id, op.name, op.node or "", op.module or "")
        assert (Path(row["file"]).name, row["line"]) == (Path(op.location.file).name, str(op.location.line))
        assert row["shape"] == (str(list(value.shape)) if value else "")
        assert row["rms"] == (repr(value.summary.rms) if value and value.summary else "")
