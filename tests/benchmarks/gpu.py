"""What recording GPT-2 (124M) costs on a GPU: python -m tests.benchmarks.gpu [time] [counts] [kernel] [profile]

Without a GPU it runs on the stand-in, at 1/256 of every size. Only the counts and the host's time mean anything then.
"""

import argparse
import contextlib
import cProfile
import pstats
import statistics
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
from transformers import AttentionInterface, GPT2Config, GPT2LMHeadModel

import recorder
from recorder import stats
from recorder.capture.ledger import backlog
from recorder.options import Options
from tests.devices.accelerator import DEVICE, cost_of, device_events, gauges
from tests.support.traces import analyse

WARM_UP, TIMED = 3, 9
KEEPING_UP, FAR_BEHIND = 4, 1000  # how many launches the stand-in is behind the host
SHRINK = 1 if gauges is None else 16  # of the width and of the length
GIB = 2**30 // SHRINK**2
BUDGET = Options().tensor_budget // SHRINK**2


def fused_attention(module, q, k, v, mask, **settings):
    """torch gives the stand-in the written-out attention, where a GPU has one op."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0].transpose(1, 2), None


if gauges is not None:
    AttentionInterface.register("sdpa", fused_attention)


def gpt2_step(batch, length, *, fused=True, shrink=SHRINK):
    torch.manual_seed(0)
    sizes = {"n_embd": 768 // shrink, "n_positions": 1024 // shrink, "vocab_size": 50257 // shrink}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    with torch.device(DEVICE):
        model, tokens = GPT2LMHeadModel(config), torch.randint(config.vocab_size, (batch, length))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused, foreach=not fused)

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()

    return step


def full_step(**options):
    return gpt2_step(16, 1024 // SHRINK, **options)


def tiny_step():
    """The same ops on tensors that cost the device nothing."""
    return gpt2_step(1, 8, shrink=32)


@contextlib.contextmanager
def under(way, step):
    """The step, warmed up."""
    with contextlib.ExitStack() as stack:
        path, around = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run.h5"), contextlib.nullcontext
        if way == "detect_anomaly":
            around = torch.autograd.detect_anomaly
        elif way != "plain":
            stack.callback(check_trace, path)
            recording = stack.enter_context(recorder.Recorder(path, watch=way == "watched", tensor_budget=BUDGET))
            around = recording.step

        def run():
            with around():
                step()

        for _ in range(WARM_UP):
            run()
        yield run


def check_trace(path):
    if (finding := analyse(path)).verdict != "clean":
        print(f"THE TRACE IS {finding.verdict}: {finding.gaps}")


def milliseconds(action):
    torch.accelerator.synchronize()
    clock = time.perf_counter if gauges is None else time.process_time
    samples = []
    for _ in range(TIMED):
        start = clock()
        action()
        torch.accelerator.synchronize()
        samples.append(clock() - start)
    return 1000 * statistics.median(samples)


def report_time():
    for label, make in (("host", tiny_step), ("step", full_step))[: 2 if gauges is None else 1]:
        step, taken = make(), {}
        for way in ("plain", "detect_anomaly", "recorded", "watched"):
            with under(way, step) as run:
                if gauges is None:
                    torch.cuda.reset_peak_memory_stats()
                taken[way] = milliseconds(run)
            peak = torch.cuda.max_memory_allocated() / GIB if gauges is None else 0
            print(f"{label} {way:15}{taken[way]:7.1f} ms {taken[way] / taken['plain']:5.2f}x plain {peak:6.2f} GiB")
        print(f"{label}: recorded / detect_anomaly = {taken['recorded'] / taken['detect_anomaly']:.2f}")


@contextlib.contextmanager
def only_free(size, step):
    """Leaves that much beside the plain step's peak."""
    if gauges is not None:
        gauges.peak = 0
        step()
        gauges.limit = gauges.peak + size
        yield
        gauges.limit = 0
        return
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step()
    ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - size, 0), dtype=torch.uint8, device=DEVICE)
    yield
    del ballast


def waits_when_far_behind(run):
    gauges.lag, drains = FAR_BEHIND, gauges.drains
    waits = cost_of(run).waits
    gauges.lag = KEEPING_UP
    return f"{FAR_BEHIND} launches behind: {waits} waits, {gauges.drains - drains} of which leave it idle"


def report_counts():
    for fused, sizes in ((True, (40, 8, 0.5)), (False, (8,))):
        step = full_step(fused=fused)
        with under("plain", step) as run:
            plain = cost_of(run)
        print(f"{'fused' if fused else 'foreach'} AdamW: the plain step has {plain}")
        for way, free in [*(("recorded", free) for free in sizes), ("watched", 8)]:
            with only_free(int(free * GIB), step), under(way, step) as run:
                cost = cost_of(run)
                more = f"{milliseconds(run):.1f} ms" if gauges is None else waits_when_far_behind(run)
            extra = f"{cost.launches - plain.launches} more launches, {cost.waits - plain.waits} more waits"
            print(f"  {way}, {free} GiB free: {extra}; {more}")


def report_kernel():
    def flat(dtype):
        return torch.randn(2**30 // dtype.itemsize, device=DEVICE).to(dtype)

    cases = {
        "float32": lambda: flat(torch.float32),
        "bfloat16": lambda: flat(torch.bfloat16),
        "float16": lambda: flat(torch.float16),
        "bfloat16 heads": lambda: flat(torch.bfloat16).view(-1, 1024, 16, 64).transpose(1, 2),
        "bfloat16 channels last": lambda: flat(torch.bfloat16).view(-1, 32, 32, 256).permute(0, 3, 1, 2),
        "float32 masked": lambda: flat(torch.float32).clamp(min=0).log(),
        "float64": lambda: flat(torch.float64),
        "float8": lambda: flat(torch.float8_e4m3fn),
    }
    source = flat(torch.float32)
    summing = milliseconds(source.sum)
    print(f"1 GiB: torch.sum takes {summing:.2f} ms")
    for name, make in cases.items():
        batch = [stats.Elements.of(make())]
        took = milliseconds(lambda batch=batch: [stats.Flight(batch) for _ in range(10)]) / 10
        print(f"  {name:23}{took:6.2f} ms {2**30 / took / 1e9:5.2f} TB/s {took / summing:6.2f}x")


def report_profile():
    if gauges is None:
        with under("recorded", full_step()) as run:
            spent = Counter()
            for event in device_events(run):
                if event.device_type.name == "CUDA":
                    is_ours = event.name in ("read_parts", "join_parts") or "Pinned" in event.name
                    spent[event.name if is_ours else "the step's own kernels"] += event.device_time / 1000
        print("device ms:", {name: round(took, 2) for name, took in spent.most_common()})
    with under("recorded", tiny_step()) as run, torch.autograd.set_multithreading_enabled(False):
        with cProfile.Profile() as profiler:
            run()
        pstats.Stats(profiler).sort_stats("cumulative").print_stats("recorder/", 40)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["time", "counts", "kernel"] if gauges is None else ["time", "counts"]
    )
    warnings.filterwarnings("ignore", "Anomaly Detection")
    if gauges is not None:
        gauges.lag = KEEPING_UP
    backlog._MOST_BYTES //= SHRINK**2
    print(f"{torch.cuda.get_device_name() if gauges is None else 'the stand-in'}, torch {torch.__version__}")
    for part in parser.parse_args().parts:
        globals()[f"report_{part}"]()


if __name__ == "__main__":
    main()
