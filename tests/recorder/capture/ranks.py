"""Three gloo ranks on loopback that record every scenario in turn: `python ranks.py FOLDER [SCENARIO ...]`.

Each scenario leaves `NAME.rankN.h5`. `NAME.rankN.same` says whether it ended bitwise as it does unrecorded.
"""

import contextlib
import datetime
import multiprocessing
import os
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import recorder
from recorder.internals import groups

WORLD, FAULTY_RANK, FAULTY_STEP, STEPS = 3, 2, 5, 7


class Gate(nn.Module):
    floor = 1.0

    def forward(self, x):
        return x * torch.log(x.abs() + self.floor)  # the fault


def ddp(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def compressed_ddp(model):
    """Its hook writes the result back on gloo's own thread."""
    wrapped = ddp(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def fsdp(model):
    mesh = init_device_mesh("cpu", (WORLD,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)


def train(wrap, recording, faulty=False, before_step=None):
    torch.manual_seed(0)
    gate = Gate()
    model = wrap(nn.Sequential(nn.Linear(4, 6), gate, nn.Linear(6, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    torch.manual_seed(0 if wrap is tensor_parallel else dist.get_rank())
    with recording():
        for step in range(STEPS):
            gate.floor = -100.0 if faulty and (dist.get_rank(), step) == (FAULTY_RANK, FAULTY_STEP) else 1.0
            if before_step:
                before_step(step)
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
    return [getattr(parameter, "_local_tensor", parameter).detach() for parameter in model.parameters()]


def overflowing_sum(recording):
    weight = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    optimizer = torch.optim.SGD([weight], 1.0)
    with recording():
        (weight * 30_000).sum().backward()
        dist.all_reduce(weight.grad)  # the sum
        optimizer.step()
    return [weight.detach()]


def every_collective(recording):
    rank = dist.get_rank()
    pair = dist.new_group([1, 2])

    def mine(size=3):
        return torch.full((size,), rank + 1.0)

    with recording():
        summed, spread, paired, reduced = mine(), mine(), mine(), mine()
        gathered, flat, shard, exchanged, passed, dealt = (
            [mine() for _ in range(WORLD)],
            mine(9),
            *map(mine, [1, 3, 3, 3]),
        )
        work = dist.all_reduce(summed, async_op=True)
        recorder.name(mine(), "unrelated")
        work.wait()
        dist.broadcast(spread, src=1)
        if rank:
            dist.broadcast(paired, src=2, group=pair)
        if rank < 2:  # which puts gloo's own count out of step
            dist.send(mine(), 1) if rank == 0 else dist.recv(passed, 0)
        dist.barrier()
        dist.reduce(reduced, dst=0)
        dist.all_gather(gathered, mine())
        dist.all_gather_into_tensor(flat, mine())
        dist.reduce_scatter_tensor(shard, mine())
        dist.all_to_all_single(exchanged, mine())
        dist.scatter(dealt, [mine() * 7 for _ in range(WORLD)] if rank == 0 else None, src=0)
        ring = mine()
        # Each rank sends before it receives, so waiting inside either call would hang.
        for work in [dist.isend(mine(), (rank + 1) % WORLD), dist.irecv(ring, (rank - 1) % WORLD)]:
            work.wait()
        results = [summed, spread, paired, passed, *gathered, flat, shard, exchanged, dealt, ring]
        results.append(functional.all_reduce(mine(), "sum", dist.group.WORLD))
        results.append(functional.all_gather_tensor(mine(), 0, dist.group.WORLD))
        results.append(functional.broadcast(mine(), 2, dist.group.WORLD))
        return [result + 0 for result in results]


def late_start(recording, backends=()):
    """Rank 1 misses the first two steps, and what follows them."""
    rank = dist.get_rank()
    group = dist.new_group()
    groups.BACKENDS_THAT_COUNT.update(backends)
    with contextlib.ExitStack() as stack:
        stack.callback(groups.BACKENDS_THAT_COUNT.difference_update, backends)
        for step in range(4):
            if step == (2 if rank == 1 else 0):
                stack.enter_context(recording(first_step=step))
            with recorder.step():
                dist.all_reduce(torch.full((1,), float(step)), group=group)
            dist.all_reduce(torch.full((1,), step + 0.5), group=group)
    return []


def coalesced(recording):
    """Gloo's count is read as NCCL's would be, which moves once for a coalesced group. Rank 1 misses the first."""
    group, count = dist.new_group(), [0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(groups, "BACKENDS_THAT_COUNT", {"gloo"}))
        stack.enter_context(
            mock.patch.object(dist.ProcessGroupGloo, "_get_sequence_number_for_group", lambda _: count[0])
        )
        for number, calls in enumerate([(0, 1, 2), (3,), (4, 5), (6,)]):
            if number == (dist.get_rank() == 1):
                stack.enter_context(recording())
            count[0] += 1
            for call in calls:
                dist.all_reduce(torch.full((1,), float(call)), group=group)
    return []


def compiled_collective(recording):
    @torch.compile(fullgraph=True)
    def mean_root(x):
        return functional.all_reduce(x.sqrt(), "sum", dist.group.WORLD) / WORLD

    with recording(), recorder.step():
        weight = torch.ones(3, requires_grad=True)
        roots = mean_root(torch.full((3,), -1.0 if dist.get_rank() == FAULTY_RANK else 4.0))  # the call
        (roots * weight).sum().backward()
    return [roots]


def killed(recording):
    def die(step):
        if (dist.get_rank(), step) == (1, 4):
            os.kill(os.getpid(), signal.SIGKILL)

    train(ddp, recording, before_step=die)


SCENARIOS = {
    "ddp": partial(train, ddp),
    "ddp_fault": partial(train, ddp, faulty=True),
    "ddp_views": partial(train, partial(ddp, gradient_as_bucket_view=True)),
    "ddp_views_fault": partial(train, partial(ddp, gradient_as_bucket_view=True), faulty=True),
    "compressed": partial(train, compressed_ddp),
    "compressed_fault": partial(train, compressed_ddp, faulty=True),
    "fsdp": partial(train, fsdp),
    "fsdp_fault": partial(train, fsdp, faulty=True),
    "tensor_parallel": partial(train, tensor_parallel),
    "tensor_parallel_fault": partial(train, tensor_parallel, faulty=True),
    "overflowing_sum": overflowing_sum,
    "every_collective": every_collective,
    "late_start": late_start,
    "late_start_counted_by_backend": partial(late_start, backends=["gloo"]),
    "coalesced": coalesced,
    "compiled_collective": compiled_collective,
}
ALSO_BATCHED = ("ddp_views_fault", "fsdp_fault", "fsdp")


def as_bytes(tensors):
    return [tensor.numpy().tobytes() for tensor in tensors]


def run_rank(rank, folder, names):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORLD), TORCHELASTIC_RUN_ID=folder.name, GLOO_SOCKET_IFNAME="lo")
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD, timeout=timeout)
    for name in names:
        os.environ["NANANALYZE_BATCHED"] = "1" if name.endswith("_batched") else "0"
        recording = partial(recorder.Recorder, folder / f"{name}.h5")
        if name == "killed":
            with contextlib.suppress(RuntimeError):  # the survivors lose their connection
                killed(recording)
            os._exit(0)
        scenario = SCENARIOS[name.removesuffix("_batched")]
        plain, recorded = scenario(lambda **options: contextlib.nullcontext()), scenario(recording)
        (folder / f"{name}.rank{rank}.same").write_text(str(as_bytes(plain) == as_bytes(recorded)))


if __name__ == "__main__":
    names = sys.argv[2:] or [*SCENARIOS, *(f"{name}_batched" for name in ALSO_BATCHED), "killed"]
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    ranks = [fork.Process(target=run_rank, args=(rank, Path(sys.argv[1]), names)) for rank in range(WORLD)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print([process.exitcode for process in ranks])
