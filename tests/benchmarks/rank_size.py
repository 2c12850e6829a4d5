"""Bytes that one of 1,000 DDP ranks writes per step: python -m tests.benchmarks.rank_size

The model has GPT-2's 12 layers but is narrow, since a trace's size follows the count of ops and not their size.
The other 999 ranks are torch's fake process group.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import GPT2Config, GPT2LMHeadModel

import recorder
from analyzer.reading.trace import Trace

FEW, MANY = 2, 22


def reduce_bucket(state, bucket):
    """DDP's own hook needs a result that the fake group does not give."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def main():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1000)
    config = GPT2Config(n_embd=48, vocab_size=512, n_positions=32, bos_token_id=0, eos_token_id=0)
    model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config), init_sync=False)
    model.register_comm_hook(None, reduce_bucket)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True)  # a GPU's default

    def step():
        tokens = torch.randint(config.vocab_size, (2, config.n_positions))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    step(), step()  # the optimizer makes its state, and DDP its buckets
    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        for steps in (FEW, MANY):
            recorder.record(step, Path(folder, "run.h5"), steps=steps, overwrite=True)
            with Trace(Path(folder, "run.rank0.h5")) as trace:
                sizes.append(Path(trace.path).stat().st_size)
                ops, gaps = trace.op_count // steps, trace.gaps
    assert not gaps, gaps
    per_step = (sizes[1] - sizes[0]) / (MANY - FEW)
    print(f"{ops:,} ops and {per_step / 1e3:,.0f} KB a step, and {(sizes[0] - FEW * per_step) / 1e3:,.0f} KB once")


if __name__ == "__main__":
    main()
