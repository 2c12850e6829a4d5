"""Three gloo ranks, and a script that imports DeepSpeed only once it is being recorded."""

import os

import pytest
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

from tests.frameworks.zero import FORWARD_FAULT, Training, batches, start_engine
from tests.support.processes import python, steps_in
from tests.support.ranks import needs_ranks, on_ranks
from tests.support.traces import analyse
from tests.support.ways import blamed, in_every_way, run

SCRIPT = """
import os, torch.distributed as dist
from tests.frameworks.zero import Training, batches

os.environ["LOCAL_RANK"] = "0"
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
training = Training(2)
for batch in batches(9, bad_forward=[7]):
    training.step(batch)
"""


@needs_ranks
@in_every_way
@pytest.mark.parametrize("stage", [2, 3])
def test_one_ranks_nan_is_found_after_skipped_overflows(way, stage, tmp_path):
    def program(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        torch.use_deterministic_algorithms(True)  # so that the padding of stage 3 holds nan
        data, training, plain = batches(9, bad_forward=[7] * (rank == 1)), Training(stage), Training(stage)
        run(way, training.step, training.state, data, "run.h5")
        for batch in data:
            plain.step(batch)
        return training.everything() == plain.everything()

    are_undisturbed, warnings = on_ranks(tmp_path, program)

    answer = analyse(tmp_path / "run.h5")
    assert all(are_undisturbed) and not any(warnings)
    assert (answer.verdict, answer.harm.step, answer.harm.rank) == ("bad", 7, 1)
    assert answer.others == ()
    assert (way, stage) == ("taped", 3) or blamed(answer) == (7, "forward", FORWARD_FAULT)


@needs_ranks
@in_every_way
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_overflow_on_one_rank_alone_is_healthy(way, stage, tmp_path, capfd):
    def program(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        torch.use_deterministic_algorithms(True)
        training = Training(stage, scale_power=8)
        run(way, training.step, training.state, batches(5, huge=[2] * (rank == 1)), "run.h5")
        return training.engine.skipped_steps

    skips, warnings = on_ranks(tmp_path, program)

    answer = analyse(tmp_path / "run.h5")
    assert skips == (1, 1, 1) and not any(warnings)
    assert (answer.verdict, answer.gaps) == ("clean", ())
    assert "went bad" not in capfd.readouterr().err


@needs_ranks
@pytest.mark.parametrize("way", ["recorded", "taped"])
def test_a_pipeline_with_skipped_overflows_is_healthy(way, tmp_path, capfd):
    def program(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        torch.manual_seed(0)
        Training(0)  # which sets up DeepSpeed's own view of the ranks
        layers = [nn.Linear(8, 8) for _ in range(3)]
        model = PipelineModule(layers, num_stages=3, loss_fn=lambda out, target: (out.float() - target).square().mean())
        engine = start_engine(model, torch.optim.AdamW(model.parameters()), 1, torch.float16, 2, 20)
        data = iter(lambda: (torch.rand(4, 8).half(), torch.ones(4, 8)), None)
        run(way, lambda _: engine.train_batch(data), None, range(9), "run.h5")
        return engine.skipped_steps

    skips, warnings = on_ranks(tmp_path, program)

    answer = analyse(tmp_path / "run.h5")
    assert 0 < min(skips) < 9 and not any(warnings)
    assert (answer.verdict, answer.gaps) == ("clean", ())
    assert "went bad" not in capfd.readouterr().err
    assert way == "taped" or steps_in(tmp_path / "run.rank1.h5") == list(range(9))


@pytest.mark.parametrize("flags", [[], ["--watch"]], ids=str)
def test_the_launcher_follows_a_late_import(flags, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    result = python(tmp_path, "-m", "nananalyze", "run", *flags, "train.py")

    assert result.stderr.count("went bad") == 1, result.stderr
    assert blamed(analyse(tmp_path / "run.h5")) == (7, "forward", FORWARD_FAULT)
