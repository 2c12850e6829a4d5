"""Watched ranks replay alone, or say that they cannot."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import recorder
from tests.support.ranks import RANKS, needs_ranks, on_ranks
from tests.support.traces import analyse

pytestmark = needs_ranks
BAD_SAMPLE = 3 * 4 * 2 * RANKS + 1  # on rank 1, in step 3


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))

    def forward(self, x):
        return super().forward(x.log())  # culprit


class Gathers(Net):
    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return super().forward(x)


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(), init_device_mesh("cpu", (RANKS,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


MODELS = {
    "ddp": lambda: nn.parallel.DistributedDataParallel(Net()),
    "unused": lambda: nn.parallel.DistributedDataParallel(
        Net(), find_unused_parameters=True, gradient_as_bucket_view=True
    ),
    "collective": lambda: nn.parallel.DistributedDataParallel(Gathers()),
    "fsdp": sharded,
}


def train(kind, *, is_bad=True):
    torch.manual_seed(0)
    features, model, losses = torch.rand(6 * 4 * 2 * RANKS, 3) + 0.5, MODELS[kind](), []
    features[BAD_SAMPLE, 0] = -1.0 if is_bad else 1.0
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), TensorDataset(features)
    for number, (x,) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))):
        with model.no_sync() if number % 2 == 0 and kind != "fsdp" else contextlib.nullcontext():
            (loss := model(x).square().mean()).backward()
        if number == 2 and dist.get_rank() == 2:
            torch.empty(0).mean().item()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach().clone())
            losses.append(str(total.item()))
    return losses


def watched_and_plain(kind, **options):
    def program(rank):
        with recorder.Recorder("run.h5", watch=True, **options):
            watched = train(kind)
        return watched, train(kind)

    return program


@pytest.mark.parametrize("kind", ["ddp", "unused"])
def test_the_rank_the_line_and_the_sample_are_named(kind, tmp_path):
    results, warnings = on_ranks(tmp_path, watched_and_plain(kind))
    assert all(watched == plain for watched, plain in results) and not any(warnings)
    found = analyse(tmp_path / "run.h5")
    assert (found.culprit.op.rank, found.culprit.op.step, found.samples, found.gaps) == (1, 3, (BAD_SAMPLE,), ())
    assert "# culprit" in found.culprit.op.location.code and not found.remarks


def test_all_ranks_replay_a_sharded_model_together(tmp_path):
    results, warnings = on_ranks(tmp_path, watched_and_plain("fsdp"))
    assert all(watched == plain for watched, plain in results) and not any(warnings)
    found = analyse(tmp_path / "run.h5")
    assert (found.culprit.op.rank, found.culprit.op.step) == (1, 3) and BAD_SAMPLE in found.data.indices
    assert "# culprit" in found.culprit.op.location.code


@pytest.mark.parametrize(("kind", "on_bad"), [("collective", "continue"), ("fsdp", "skip")])
def test_a_model_that_talks_to_other_ranks_is_not_replayed_alone_and_says_so(kind, on_bad, tmp_path):
    results, warnings = on_ranks(tmp_path, watched_and_plain(kind, on_bad=on_bad))
    assert all(watched[:4] == plain[:4] for watched, plain in results) and not any(warnings)
    found = analyse(tmp_path / "run.h5")
    assert (found.verdict, found.culprit, found.harm.rank, found.harm.step) == ("bad", None, 1, 3)
    assert BAD_SAMPLE in found.data.indices
    assert "talks to other ranks" in found.remarks[0] and "--window 3:4" in found.remarks[0]


def test_all_ranks_skip_together(tmp_path):
    results, warnings = on_ranks(tmp_path, watched_and_plain("ddp", on_bad="skip"))
    assert not any(warnings)
    assert all(watched[:3] == plain[:3] and "nan" not in watched[4:] for watched, plain in results)
    assert len({tuple(watched) for watched, _ in results}) == 1
