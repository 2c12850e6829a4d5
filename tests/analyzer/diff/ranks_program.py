"""Records several small DDP runs on two gloo ranks, into the folder that it is given."""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import recorder


def record(folder, rank, name):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)))
    extra = nn.Parameter(torch.ones(2) + rank * (name == "start"))
    weights = [*model.parameters(), *[extra] * (name in ("start", "unsynced"))]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    torch.manual_seed(1 + rank)
    data, count = torch.randn(3, 4, 8), itertools.count()

    def step():
        number = next(count)
        faulty = rank == 1 and number == 1
        optimizer.param_groups[0]["lr"] = 0.2 if faulty and name == "rate" else 0.1
        optimizer.zero_grad()
        out = model(data[number]) * extra
        loss = (out * (3 if faulty and name == "gain" else 2)).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    recorder.record(step, folder / f"{name}.h5", steps=3)


def record_sharded(folder):
    model = fully_shard(nn.Linear(8, 8))
    recorder.record(lambda: model(torch.randn(4, 8)).sum().backward(), folder / "sharded.h5")


def work(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for name in ("healthy", "again", "gain", "rate", "start", "unsynced"):
        record(folder, rank, name)
    record_sharded(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
