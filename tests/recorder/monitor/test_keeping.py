"""Which steps reach the file, and when."""

import json
import math
import os
import subprocess

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import analyzer
import recorder
from analyzer.commands import main
from recorder import stats
from recorder.loop import steps
from tests.support.processes import answer, python, start_python, steps_in
from tests.support.scripts import run_recorded
from tests.support.traces import analyse

pytestmark = pytest.mark.without_pytest_frames


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "run.h5"


def loop(count, batch_of, model=None, after=lambda step, out: None):
    model = model or nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(count):
        out = model(batch_of(step))
        after(step, out)
        optimizer.zero_grad()
        out.square().mean().backward()
        optimizer.step()


def noise(step):
    return torch.randn(8, 4)


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_last": 2}, {"max_bytes": 1 << 20}], ids=str)
def test_a_birth_is_kept_however_long_it_is_carried(options, path):
    def program():
        carried = torch.ones(4)

        def batch_of(step):
            nonlocal carried
            carried = (carried - 2.0 * (step == 300)).sqrt()  # culprit
            return noise(step) * (carried if step == 340 else 1)

        loop(350, batch_of)

    finding = run_recorded(program, path, **options)

    assert (finding.culprit.op.step, finding.culprit.cause, finding.harm.step) == (300, "out-of-domain", 340)
    assert finding.gaps == ()
    assert 320 not in steps_in(path)
    assert any("steps that were not kept" in line for line in finding.culprit.evidence)


def test_a_mask_from_the_set_up_is_still_known_for_one(path):
    def program():
        mask, model = torch.full((8, 4), -math.inf).triu(1), nn.Linear(4, 1)

        def batch_of(step):
            hidden = torch.zeros(8, 4).masked_fill(torch.tensor([step == 20, False, False, False]), -math.inf)
            return (noise(step) + mask + hidden).softmax(-1)

        loop(30, batch_of, model)

    finding = run_recorded(program, path, keep_last=2)
    assert (finding.culprit.cause, finding.culprit.op.step, finding.gaps) == ("fully-masked-row", 20, ())


def test_a_birth_that_found_no_room_is_still_named(path):
    def program():
        kept = []

        def batch_of(step):
            kept.append((noise(step) - 9).log())
            return kept[10] if step == 20 else noise(step)

        loop(22, batch_of)

    finding = run_recorded(program, path, keep_last=2)
    assert (finding.verdict, finding.culprit.cause) == ("bad", "not-recorded")
    assert "step 10, in `aten.log` at test_keeping.py" in finding.culprit.explanation


def test_masks_and_metrics_in_every_step_keep_no_more_steps_in_a_longer_run(tmp_path):
    def kept_of(count):
        metrics = []

        def log(step, out):
            metrics.append(out.detach()[out > 100].mean())
            metrics[-1].item()

        def masked(step):
            return noise(step).masked_fill(torch.eye(8, 4, dtype=torch.bool), -math.inf).softmax(-1)

        finding = run_recorded(lambda: loop(count, masked, after=log), tmp_path / "run.h5", keep_last=2)
        assert (finding.verdict, [each.cause for each in finding.noticed]) == ("clean", ["empty-mean"])
        return steps_in(tmp_path / "run.h5")

    assert (kept_of(20), kept_of(200)) == ([0, 1, 2, 3, 18, 19], [0, 1, 2, 3, 198, 199])


def test_a_clean_answer_shows_what_was_noticed_and_which_steps_it_lacks(path):
    run_recorded(
        lambda: loop(12, noise, after=lambda step, out: print(f"{out.detach()[:0].mean()}") if step == 5 else None),
        path,
        keep_last=2,
    )
    result = CliRunner().invoke(main, ["first-bad", str(path)])
    assert result.exit_code == 0
    for part in (
        "noticed: nan from `aten.mean` at test_keeping.py",
        "no elements",
        "printed at",
        "steps 0 to 4, 6 to 9",
    ):
        assert part in result.stdout
    assert "did no harm" not in result.stdout
    found = answer("first-bad", path)
    assert ([each["met"]["how"] for each in found["noticed"]], found["unseen"]) == (["printed"], [[0, 4], [6, 9]])


def test_steps_outside_the_window_are_called_unseen(path):
    finding = run_recorded(lambda: loop(12, noise), path, window=(3, 6))
    assert finding.unseen == ((0, 2), (6, 11))
    assert "steps 0 to 2, 6 to 11 went unseen" in finding.remarks[0]


def test_a_long_message_is_shortened(path):
    def program():
        torch.ones(1)
        raise ValueError("x" * 900 + "\nmore")

    (remark,) = run_recorded(program, path).remarks
    assert remark == f"step 0 raised ValueError: {'x' * 160} ..."


LEAVES_AT_ONCE = """
import os, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(9):
    batch = (torch.rand(8, 4) - 2.0 * (step == 5)).log()
    {}
    optimizer.step()
    if step == 5:
        os._exit(3)
"""


@pytest.mark.parametrize("meets", ["model(batch).sum().backward()", "with torch.no_grad(): model(batch).argmax()"])
def test_an_announced_step_is_on_disk(meets, tmp_path):
    (tmp_path / "train.py").write_text(LEAVES_AT_ONCE.format(meets))
    done = python(tmp_path, "-m", "recorder", "--keep-last", "2", "train.py")
    assert (done.returncode, "went bad" in done.stderr) == (3, True)
    assert answer("first-bad", tmp_path / "run.h5")["culprit"]["cause"] == "log-of-negative"


JOB = """
import sys, torch
model = torch.nn.Linear(4, 1)
model((torch.rand(8, 4) - float(sys.argv[1])).log()).sum().backward()
print(flush=True)
input()
"""


def test_two_jobs_with_one_path_each_name_their_own_file(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    jobs = []
    for shift in ("2", "0"):
        jobs.append(start_python(tmp_path, "-m", "recorder", "train.py", shift))
        jobs[-1].stdout.readline()
    named = [job.communicate("\n")[1].split()[-1] for job in jobs]

    assert named == ["run.h5", "run.2.h5"]
    assert [answer("first-bad", tmp_path / name)["verdict"] for name in named] == ["bad", "clean"]
    assert {answer("info", tmp_path / name)["state"] for name in named} == {"sealed"}


def test_a_trace_that_was_moved_aside_is_sealed_and_named_where_it_is(path):
    with pytest.raises(recorder.BadStep) as bad, recorder.Recorder(path, on_bad="raise") as recording:
        subprocess.run(["mv", path, f"{path}.1"], check=True)
        loop(1, lambda step: noise(step).log())
    assert bad.value.command.endswith("run.h5.1")
    assert (recording.path.name, steps_in(recording.path)) == ("run.h5.1", [0])


def test_the_command_serves_from_the_folder_that_the_program_left(tmp_path):
    (tmp_path / "outputs").mkdir()
    program = "import os, torch, recorder; os.chdir('outputs'); recorder.record(lambda: torch.zeros(()) / 0, 'run.h5')"
    assert python(tmp_path, "-c", program).stderr.split()[-1] == os.fspath(tmp_path.resolve() / "outputs" / "run.h5")


def test_a_limit_that_was_passed_needs_no_flag(path):
    with pytest.raises(recorder.BadStep) as bad, recorder.Recorder(path, on_bad="raise", above=1e4):
        loop(5, lambda step: noise(step) * (1e5 if step == 3 else 1))
    result = CliRunner().invoke(main, [*bad.value.command.split()[1:], "--json"])
    culprit = json.loads(result.stdout)["culprit"]
    assert ("--above" in bad.value.command, culprit["kind"], culprit["step"]) == (False, "large", 3)


def test_a_descent_by_hand_has_a_step_for_each_backward_pass_with_its_update(path):
    weight = torch.ones(3, requires_grad=True)
    with recorder.Recorder(path):
        for _ in range(4):
            (weight * torch.randn(3)).sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
    with analyzer.open(path) as run:
        names = [[op.operator.family for op in run.ops() if op.step == step] for step in steps_in(path)]
    assert [(each[0], each[-1]) for each in names] == [("randn", "sub")] * 4


def test_micro_batches_without_a_module_wait_for_their_optimizer(path):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    with recorder.Recorder(path):
        for batch in range(6):
            weight.square().sum().backward()
            if batch % 3 == 2:
                optimizer.step()
    assert steps_in(path) == [0, 1]


def test_a_loop_with_no_backward_pass_has_steps_of_a_bounded_length(tmp_path):
    (tmp_path / "simulate.py").write_text("import torch\nx = torch.ones(2)\nfor _ in range(140_000): x = x.sin()\n")
    python(tmp_path, "-m", "recorder", "--keep-last", "1", "simulate.py")
    assert answer("info", tmp_path / "run.h5")["ops"] < 80_000


def test_a_loop_that_skips_every_batch_has_steps_too(path, monkeypatch):
    monkeypatch.setattr(steps, "_LONGEST_STEP", 4096)

    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3000):
            loss = model(noise(step) / (step == 0) * (step == 0)).sum()
            if loss.isfinite():
                loss.backward()
                optimizer.step()

    finding = run_recorded(program, path, keep_last=0)
    assert (finding.harm.role, finding.culprit.op.step) == ("loss", 1)
    assert finding.ops < 10_000


def wrapped_step():
    weight = TwoTensor(-torch.ones(3), -torch.ones(3)).requires_grad_()

    def step():
        loss = weight.sqrt().sum()
        loss.backward()
        return loss

    return step, weight


def test_a_loss_that_cannot_be_measured_is_a_gap(path):
    recorder.record(wrapped_step()[0], path)
    finding = analyse(path)
    assert finding.verdict == "inconclusive"
    assert [gap.partition(" could not be measured")[0] for gap in finding.gaps] == [
        "the loss",
        "the gradient of `weight`",
    ]


def test_a_loss_that_watch_cannot_measure_is_a_gap(path):
    step, weight = wrapped_step()
    with recorder.watch(step, path, state=[weight]) as watched:
        watched()
    finding = analyse(path)
    assert (finding.verdict, "the loss could not be measured" in finding.gaps[0]) == ("inconclusive", True)


def test_a_summary_that_runs_out_of_memory_is_a_gap(path, monkeypatch):
    monkeypatch.setattr(stats, "entries_of", lambda *args: torch.empty(1 << 60))
    recorder.record(lambda: torch.eye(3).to_sparse().to_dense().sum(), path)
    finding = analyse(path)
    assert (finding.verdict, "a tensor could not be measured in step 0" in finding.gaps[0]) == ("inconclusive", True)
