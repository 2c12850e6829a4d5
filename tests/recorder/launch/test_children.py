"""Ranks that Slurm or the script itself starts, with real processes and gloo."""

import json

import pytest

from analyzer.reading.run import Run
from recorder.environment import Rank, expected_rank
from tests.support.launches import start_launcher, status_of
from tests.support.processes import answer, python
from tests.support.ranks import in_processes, needs_ranks

pytestmark = needs_ranks

# Without an optimizer or DDP, since they import Dynamo and double the time that a process takes.
TRAIN = """
import os, sys, time, torch
import torch.distributed as dist, torch.multiprocessing as mp

def train(rank, faulty=1, store=None, world=2):
    if store:
        dist.init_process_group("gloo", f"file://{os.path.abspath(store)}", rank=rank, world_size=world)
    model = torch.nn.Linear(3, 1)
    loader = torch.utils.data.DataLoader(torch.ones(3, 3), num_workers=1, multiprocessing_context="fork")
    for step, x in enumerate(loader):
        model.zero_grad()
        loss = (model(x) + (-9 if step == 2 and rank == faulty else 9)).log().sum()  # culprit
        loss.backward()
        if store:
            dist.all_reduce(model.weight.grad)
"""


def write_script(folder, main, before=""):
    lines = "".join(f"    {line}\n" for line in main.splitlines())
    (folder / "train.py").write_text(f'{TRAIN}{before}\nif __name__ == "__main__":\n{lines}')


def launch(folder, main, *flags, before="", status=0):
    write_script(folder, main, before)
    assert status_of(start_launcher(folder, *flags, "train.py")) == status, (folder / "log").read_text()


def files_in(folder):
    return sorted(path.name for path in folder.glob("*.h5*"))


def assert_blames(path, rank, step=2):
    found = answer("first-bad", path)
    culprit = found["culprit"]
    assert (culprit["rank"], culprit["step"], found["gaps"]) == (rank, step, [])
    assert "# culprit" in culprit["location"]["code"]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=4", Rank()),  # a batch script
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1", Rank()),  # a shell of `salloc`
        ("SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4", Rank(3, 4)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16", Rank(9, 16)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=0 WORLD_SIZE=1", Rank()),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 WORLD_SIZE=2", Rank(1, 2)),
        ("SLURM_PROCID=x SLURM_STEP_NUM_TASKS=2", Rank()),
    ],
)
def test_which_variables_count(monkeypatch, variables, rank):
    for each in variables.split():
        monkeypatch.setenv(*each.split("="))
    assert expected_rank() == rank


def test_ranks_of_slurm_alone_and_their_requeue(tmp_path):
    """Each has a parent of its own, as on two machines. In the second launch a group swaps their numbers."""
    (tmp_path / "run.h5").write_text("an earlier run's")
    main = "task = int(os.environ['SLURM_PROCID'])\n"
    main += "train(1 - task, 0, 'store') if os.environ['SLURM_RESTART_COUNT'] == '1' else train(task)"
    (tmp_path / "train.py").write_text(TRAIN + main)

    def step_daemon(task, restarts):
        step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_RESTART_COUNT": restarts}
        assert status_of(start_launcher(tmp_path, "train.py", SLURM_PROCID=task, **step)) == 0

    for restarts in "01":
        in_processes(step_daemon, ("0", restarts), ("1", restarts))
        assert_blames(tmp_path / "run.h5", 1 - int(restarts))
    (tmp_path / "run.h5.1").rename(tmp_path / "earlier")
    assert files_in(tmp_path) == ["run.rank0.h5", "run.rank0.h5.1", "run.rank1.h5", "run.rank1.h5.1"]
    assert_blames(tmp_path / "run.h5.1", 1)


def test_spawned_ranks_in_a_project_with_a_recorder_of_its_own(tmp_path):
    (tmp_path / "recorder.py").write_text("OWN = True")
    before = """
import random, recorder
assert recorder.OWN
torch.manual_seed(3)
def swapped(index):
    os.write(1, b'%a\\n' % [index, torch.initial_seed(), random.random()])
    train(1 - index, 1, "store")
"""
    write_script(tmp_path, "mp.spawn(swapped, nprocs=2)", before)
    run = python(tmp_path, "-m", "nananalyze", "run", "--seed", "5", "train.py")

    assert (run.returncode, run.stderr.splitlines()[-1]) == (0, "next: nananalyze first-bad run.h5"), run.stderr
    first, second = sorted(map(json.loads, run.stdout.splitlines()))
    assert first[1] == second[1] == 3 and first[2] != second[2]
    assert files_in(tmp_path) == ["run.parent.h5", "run.rank0.h5", "run.rank1.h5"]
    assert_blames(tmp_path / "run.h5", 1)
    assert_blames(tmp_path, 1)
    assert answer("first-bad", tmp_path / "run.parent.h5")["verdict"] == "inconclusive"


@pytest.mark.parametrize("flags", [(), ("--watch",)])
def test_each_spawn_has_its_traces_and_helpers_have_none(tmp_path, flags):
    main = """
mp.start_processes(torch.ones, nprocs=2, start_method="fork")
mp.start_processes(train, (None, "store"), 2, start_method="fork")
mp.start_processes(train, (1,), 2, start_method="fork")
"""
    launch(tmp_path, main, *flags)

    assert files_in(tmp_path) == ["run.parent.h5", *(f"run.{at}rank{n}.h5" for at in ("", "spawn3.") for n in "01")]
    assert_blames(tmp_path / "run.spawn3.h5", 1)
    found = answer("first-bad", tmp_path / "run.h5")
    assert (found["verdict"], len(found["gaps"]), "run.spawn3.h5" in found["gaps"][0]) == ("inconclusive", 1, True)
    (tmp_path / "run.spawn3.rank0.h5").unlink()
    (tmp_path / "run.spawn3.rank1.h5").unlink()
    assert "missing" in answer("first-bad", tmp_path / "run.h5")["gaps"][0]


def test_a_parent_that_trains_after_its_helpers_keeps_its_file(tmp_path):
    launch(tmp_path, "mp.start_processes(torch.ones, nprocs=2, start_method='fork')\ntrain(0, 0)")

    assert files_in(tmp_path) == ["run.h5"]
    assert answer("first-bad", tmp_path / "run.h5")["culprit"]["step"] == 2


def test_ranks_that_the_parent_terminates_keep_their_steps(tmp_path):
    before = """
def dies(rank):
    train(rank, None, "store")
    time.sleep(300) if rank == 0 else 1 / 0
"""
    main = "mp.start_processes(dies, nprocs=2, start_method='fork')"
    launch(tmp_path, main, "--keep-last", "2", before=before, status=1)

    with Run([tmp_path / "run.h5"]) as ranks:
        ends = [(each.file.state, each.exception["type"], each.step_numbers[-2:]) for each in ranks.traces.values()]
    assert ends == [("sealed", "Terminated", [1, 2]), ("sealed", "ZeroDivisionError", [1, 2])]
    assert answer("first-bad", tmp_path / "run.h5")["verdict"] == "clean"


def test_an_idle_parent_of_unrecorded_processes_is_not_clean(tmp_path):
    launch(tmp_path, "torch.ones(2)\nchild = mp.get_context('fork').Process(target=train, args=(1,))\nchild.start()")

    found = answer("first-bad", tmp_path / "run.h5")
    assert (files_in(tmp_path), found["verdict"]) == (["run.h5"], "inconclusive")
    assert "processes that it started" in found["gaps"][0]


LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, x, step):
        return self.layer((x - 2 * (step == 2 and self.global_rank == 1)).log()).sum()  # culprit

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(strategy):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6, 3)))
"""


@pytest.mark.parametrize(
    ("strategy", "flags", "others"), [("ddp", (), []), ("ddp_fork", ("--watch",), ["run.parent.h5"])]
)
def test_the_ranks_of_lightning(tmp_path, strategy, flags, others):
    pytest.importorskip("lightning")
    launch(tmp_path, f"fit({strategy!r})", *flags, before=LIGHTNING)

    assert files_in(tmp_path) == [*others, "run.rank0.h5", "run.rank1.h5"]
    assert_blames(tmp_path / "run.h5", 1)
