"""GPT-2 (124M) on a GPU, recorded and under `detect_anomaly`: python -m tests.benchmarks.gpu [BATCH] [--dry-run]

`--dry-run` only checks this script, with a tiny model on the CPU.
"""

import contextlib
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import recorder
from analyzer.reading.trace import Trace

WARM_UP, TIMED = 3, 10


def gpt2_step(device, batch):
    torch.manual_seed(0)
    config = GPT2Config() if device == "cuda" else GPT2Config(n_layer=1, n_embd=24, n_positions=8)
    model = GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(config.vocab_size, (batch, config.n_positions), device=device)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()

    return step


def measure(step, device, around_step=contextlib.nullcontext):
    """The median seconds of a step, and the device's peak memory."""
    on_gpu, seconds = device == "cuda", []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        with around_step():
            step()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:]), torch.cuda.max_memory_allocated() if on_gpu else 0


def main():
    device = "cpu" if "--dry-run" in sys.argv else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("no CUDA device")
    batch = next((int(argument) for argument in sys.argv[1:] if argument.isdigit()), 16)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    step = gpt2_step(device, batch)
    results = {"plain": measure(step, device), "detect_anomaly": measure(step, device, torch.autograd.detect_anomaly)}
    with tempfile.TemporaryDirectory() as folder:
        with recorder.Recorder(Path(folder, "run.h5")) as recording:
            results["recorder"] = measure(step, device, recording.step)
        with Trace(Path(folder, "run.h5")) as trace:
            ops, gaps = trace.op_count // trace.step_count, trace.gaps
    hardware = torch.cuda.get_device_name() if device == "cuda" else "dry run on the CPU"
    print(f"{hardware}, torch {torch.__version__}, batch {batch}, {ops:,} ops a step, gaps: {list(gaps)}")
    for name, (seconds, peak) in results.items():
        print(f"{name:15}{seconds * 1e3:8.1f} ms {seconds / results['plain'][0]:6.2f}x {peak / 2**30:7.2f} GiB")


if __name__ == "__main__":
    main()
