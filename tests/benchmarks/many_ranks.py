"""Time and memory of `first-bad` over many rank files: python -m tests.benchmarks.many_ranks [RANKS] [OPS]

Recording every rank would take minutes. So two ranks are recorded under DDP, a healthy one and the last one, whose last
step has a fault. The other files are copies of the healthy one with another rank in their header.
"""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.repeated import run_command

OPS_PER_STEP = 500  # a little under what the model below runs


def record_rank(folder, index, ranks, steps):
    import torch
    import torch.distributed as dist
    from torch import nn

    import recorder

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=index, world_size=2)
    layers = [layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    dist.get_process_group_ranks = lambda group: list(range(ranks))  # what the notes of a real run would say
    with recorder.Recorder(folder / "pair.h5"):
        for step in range(steps):
            optimizer.zero_grad()
            shift = -9 if (index, step) == (1, steps - 1) else 9
            model((torch.rand(8, 16) + shift).log()).square().mean().backward()
            optimizer.step()


def copy_as_rank(source, target, rank, ranks):
    import h5py
    import hdf5plugin  # noqa: F401 (its import teaches h5py zstd)
    import zstandard

    shutil.copy(source, target)
    with h5py.File(target, "r+") as file:
        table = file["about"]
        about = json.loads(table[:].tobytes())
        about["header"] |= {"rank": rank, "world_size": ranks}
        text = json.dumps(about, separators=(",", ":")).encode().ljust(table.nbytes)
        table.id.write_direct_chunk((0,) * table.ndim, zstandard.ZstdCompressor(write_checksum=True).compress(text))


def main():
    ranks, ops = ([int(argument) for argument in sys.argv[1:]] + [64, 100_000][len(sys.argv) - 1 :])[:2]
    steps = -(-ops // OPS_PER_STEP)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pair = [multiprocessing.Process(target=record_rank, args=(folder, index, ranks, steps)) for index in range(2)]
        for process in pair:
            process.start()
        for process in pair:
            process.join()
        for rank in range(ranks):
            copy_as_rank(folder / f"pair.rank{int(rank == ranks - 1)}.h5", folder / f"run.rank{rank}.h5", rank, ranks)
        size = (folder / "run.rank0.h5").stat().st_size
        done = run_command("first-bad", folder / "run.h5", "--json")
    answer = done.answer
    culprit = answer["culprit"]
    assert (culprit["rank"], culprit["step"], culprit["op"]) == (ranks - 1, steps - 1, "aten.log.default"), culprit
    assert not answer["gaps"], answer["gaps"]
    print(f"{ranks} ranks of {answer['ops'] // ranks:,} ops and {size / 1e6:.1f} MB: found on rank {culprit['rank']}")
    print(f"{done.seconds:.1f} s, {done.peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
