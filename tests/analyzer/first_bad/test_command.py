"""`nananalyze first-bad` as its user sees it."""

import json
import os
import runpy
import subprocess
import sys

import pexpect
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import recorder
from analyzer.commands import main
from tests.support import ROOT
from tests.support.traces import analyse

SAMPLES = ROOT / "samples"
# Importing torch fails in this process, as on a laptop that has none.
WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; import analyzer.commands as c; c.main()",
]


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words])


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("run é") / "run.h5"
    weight = nn.Parameter(torch.tensor([-200.0, -300.0]))

    def step():
        weight.masked_fill(weight < -250, -torch.inf).softmax(0)
        mass = weight.exp()
        share = mass / mass.sum()  # [bold]é\x1b[31m
        loss = share.sum()
        loss.backward()
        return loss

    recorder.record(step, path)
    return path


def test_the_answer_has_the_line_the_numbers_and_what_to_do(trace):
    result = run("first-bad", trace)

    assert result.exit_code == 1
    assert result.output.startswith("nan born in step 0, forward, in `aten.div`: 0 / 0\n")
    for words in (
        "share = mass / mass.sum()  # [bold]",
        "at [0]: 0.0 / 0.0; 2 of 2 elements, float32 [2]",
        "the divisor underflowed to 0 in `aten.exp` at test_command.py:",
        "reached the loss 1 op later",
        "1 other source of inf did no harm",
        "help: stay in log space",
    ):
        assert words in result.output


def test_all_and_stack(trace):
    output = run("first-bad", trace, "--all", "--stack").output

    assert "-inf given as a Python number; absorbed by `aten._softmax`" in output
    assert "recorder.record(step, path)" in output


def test_json_keeps_to_the_contract(trace):
    answer = json.loads(run("first-bad", trace, "--json").stdout, parse_constant=pytest.fail)

    assert (answer["schema"], answer["complete"], answer["gaps"], answer["verdict"]) == (1, True, [], "bad")
    culprit = answer["culprit"]
    assert (culprit["op"], culprit["node"], culprit["kind"], culprit["rank"]) == ("aten.div.Tensor", None, "nan", 0)
    assert culprit["location"].keys() == {"file", "line", "function", "code"}
    assert (culprit["outputs"][0]["nan"], culprit["outputs"][0]["min"], culprit["inputs"][0]["zero"]) == (2, "nan", 2)
    assert (answer["harm"]["role"], [op["op"] for op in answer["path"]]) == (
        "loss",
        [culprit["op"], "aten.sum.default"],
    )
    assert answer["harmless"][0]["absorbed_by"]["op"] == "aten._softmax.default"


def test_it_needs_no_torch_and_takes_a_pipe_in_an_ascii_locale(trace):
    environment = {**os.environ, "LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}
    done = subprocess.run([*WITHOUT_TORCH, "first-bad", trace], capture_output=True, env=environment)

    assert (done.returncode, done.stderr) == (1, b"")
    assert b"# [bold]\\xe9" in done.stdout and b"\x1b" not in done.stdout


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_a_narrow_terminal_with_and_without_colour(trace, no_color, has_colour):
    environment = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": no_color}
    command = pexpect.spawn(
        WITHOUT_TORCH[0], [*WITHOUT_TORCH[1:], "first-bad", str(trace)], env=environment, dimensions=(24, 30)
    )
    output = command.read()

    assert b"share = mass / mass.sum()" in output
    assert (b"31m" in output.splitlines()[0]) == has_colour


@pytest.mark.parametrize("command", ["first-bad", "info", "grads", "timeline", "ops", "graph"])
def test_a_bad_file_gets_one_line_and_exit_2(trace, tmp_path, command):
    contents = {"empty": b"", "foreign": b"not a trace" * 100, "cut": trace.read_bytes()[:5000]}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)

    for name in (*contents, "missing"):
        result = run(command, tmp_path / name)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert result.stderr.startswith(f"error: {tmp_path / name} ")


def test_a_trace_with_nothing_in_it_is_inconclusive(tmp_path):
    recorder.record(lambda: None, tmp_path / "run.h5")

    result = run("first-bad", tmp_path / "run.h5")

    assert result.exit_code == 2 and result.output.startswith("inconclusive")


@pytest.mark.parametrize("sign", [1, -1])
def test_above_finds_a_finite_spike_and_passes_a_finite_mask_by(tmp_path, sign):
    weight = nn.Parameter(torch.ones(3))

    def step():
        shares = weight.masked_fill(torch.tensor([True, False, False]), -1e9).softmax(0)
        spike = shares / (sign * 1e-8)
        return spike.sum()

    recorder.record(step, tmp_path / "run.h5")

    assert analyse(tmp_path / "run.h5").verdict == analyse(tmp_path / "run.h5", above=1e10).verdict == "clean"
    finding = analyse(tmp_path / "run.h5", above=1e6)
    assert (finding.culprit.kind, finding.culprit.op.location.code) == ("large", "spike = shares / (sign * 1e-8)")
    assert run("first-bad", tmp_path / "run.h5", "--above", "1e6").exit_code == 1
    assert run("first-bad", tmp_path / "run.h5", "--above", "-1").exit_code == 2


def test_growth_is_dated(tmp_path):
    level, factors = torch.ones(2), iter([1.0] * 20 + [3.0] * 10)

    recorder.record(lambda: level.mul_(next(factors)).exp().sum(), tmp_path / "run.h5", steps=30)

    finding = analyse(tmp_path / "run.h5")
    assert finding.culprit.op.step == 24
    assert any("has grown since step 19: from 1.0 to 243.0" in line for line in finding.culprit.evidence)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("sample", "cause", "code"),
    [
        ("divide_by_zero", "division-by-zero", "ratio = x / divisor"),
        ("point_renderer", "where-trap", "screen = points[:, :2] / depth"),
        ("learned_exponent", "log-of-negative", "readings**self.exponent"),
        ("float16_transformer", "overflow", "scores = query @ key.mT"),
    ],
)
def test_sample(sample, cause, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(SAMPLES / f"{sample}.py"))

    culprit = analyse(f"{sample}.h5").culprit

    assert culprit.cause == cause and code in culprit.op.location.code


def test_the_wrapper_of_an_operator_is_not_shown_as_a_library_line(tmp_path):
    recorder.record(lambda: (torch.tensor([-1.0]) ** 0.5).sum(), tmp_path / "run.h5")

    output = run("first-bad", tmp_path / "run.h5").output

    assert "** 0.5" in output and "_tensor.py" not in output


def test_a_watched_run_that_stayed_healthy_is_clean(tmp_path):
    model = nn.Linear(2, 1)
    with recorder.watch(lambda: model(torch.ones(2)).sum().backward(), tmp_path / "run.h5", state=[model]) as step:
        for _ in range(3):
            step()

    result = run("first-bad", tmp_path / "run.h5")

    assert result.exit_code == 0 and "checked every step up to 2" in result.output
