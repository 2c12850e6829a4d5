import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.analyzer.diff.support import compare, run_diff


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, Path(__file__).with_name("ranks_program.py"), folder], check=True, timeout=300)
    return folder


def test_equal_runs_rank_by_rank(folder):
    answer = compare(folder / "healthy.h5", folder / "again.h5")
    assert (answer.verdict, answer.ranks) == ("same", 2)


def test_the_rank_that_parts_first_is_named_and_not_the_one_that_receives_it(folder):
    first = compare(folder / "healthy.h5", folder / "gain.h5").first
    assert (first.rank, first.step, first.phase, first.reason) == (1, 1, "forward", "argument")
    received = compare(folder / "healthy.h5", folder / "gain.h5", rank=0).first
    assert (received.step, received.phase, received.reason) == (1, "backward", "input")
    assert "other ranks" in received.explanation


def test_a_missing_rank_is_a_gap(folder, tmp_path):
    shutil.copy(folder / "again.rank0.h5", tmp_path)
    answer = compare(folder / "healthy.h5", tmp_path / "again.h5")
    assert (answer.verdict, answer.gaps) == ("inconclusive", ("b: the trace of rank 1 is missing",))


def test_replicas_with_other_batches_agree(folder):
    assert compare(folder / "gain.rank0.h5", folder / "gain.rank1.h5").verdict == "same"
    result = run_diff(folder / "healthy.h5")
    assert result.exit_code == 0 and "the ranks' parameters agree bit for bit" in result.stdout


@pytest.mark.parametrize(
    ("name", "step", "phase", "reason", "words"),
    [
        ("rate", 1, "optimizer", "argument", "is updated differently"),
        ("start", 0, "input", "input", "`extra` differs before its update"),
        ("unsynced", 0, "backward", "input", "the gradient of `extra` differs"),
    ],
)
def test_replicas_that_drift(folder, name, step, phase, reason, words):
    result = run_diff(folder / f"{name}.h5", "--json")
    first = json.loads(result.stdout)["first"]
    assert (result.exit_code, first["step"], first["phase"], first["reason"]) == (1, step, phase, reason)
    assert words in first["explanation"] and (first["a"]["rank"], first["b"]["rank"]) == (0, 1)


def test_shards_are_not_replicas(folder):
    result = run_diff(folder / "sharded.h5")
    assert result.exit_code == 2 and "hold shards" in result.stdout
