"""Kernels that summarise many tensors of a device in one launch. One is used once it has agreed with plain torch."""

import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Final

import torch

from recorder.stats import in_torch, jobs, rows
from recorder.stats.extents import Extent
from recorder.stats.patterns import mix
from recorder.tracefile.messages import warn
from recorder.tracefile.schema import SUMMARY

Kernel = Callable[[torch.Tensor, int, torch.Tensor], None]  # takes a table of jobs, their parts in all, and their rows

_PROBE_SHAPE: Final = (13, 15, 32)  # several parts, and not a whole number of blocks


def _triton() -> Kernel | None:
    """A user's `TRITON_INTERPRET` would apply to our kernel too, at half a minute for a million elements."""
    if os.environ.get("NANANALYZE_TRITON") == "0" or importlib.util.find_spec("triton") is None:
        return None
    from recorder.stats import triton_launch

    return None if triton_launch.IS_INTERPRETED else triton_launch.launch


LOADERS: Final[dict[str, Callable[[], Kernel | None]]] = {"cuda": _triton, "xpu": _triton}  # by the type of device


@cache
def kernel_for(device: torch.device) -> Kernel | None:
    """The first call waits for the device, which must be the current one."""
    try:
        if (kernel := LOADERS.get(device.type, lambda: None)()) is not None:
            _check(kernel, device)
    except torch.OutOfMemoryError:  # no fault of the kernel's
        raise
    except Exception as error:  # Triton compiles at run time, which can fail in any way
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        warn(f"dropped the summary kernel for {device} ({reason}). Plain torch takes over, and is slower.")
        return None
    return kernel


def run(kernel: Kernel, placed: Sequence[tuple[int, jobs.Job]], results: torch.Tensor) -> None:
    """Queues the jobs, each with the address of its first element, to fill the first rows of `results`."""
    words, part_count = jobs.table_of(placed)
    table = torch.empty((len(placed), jobs.WIDTH), dtype=torch.int64, device="cpu", pin_memory=not results.is_cpu)
    table.numpy().data.cast("B")[:] = words
    kernel(table.to(results.device, non_blocking=True), part_count, results)


def _check(kernel: Kernel, device: torch.device) -> None:
    on_cpu = _probes()
    probes = [each.to(device) for each in on_cpu]
    on_cpu, probes = ([view for each in both for view in (each, each.transpose(0, 1))] for both in (on_cpu, probes))
    found = torch.empty((len(probes), rows.WIDTH), dtype=torch.int64, device=device)
    run(kernel, [(each.data_ptr(), job) for each in probes if (job := jobs.job_for(Extent(each)))], found)
    expected = torch.empty_like(found, device="cpu")
    for probe, row in zip(on_cpu, expected, strict=True):
        in_torch.write_dense(probe, row)
    for probe, ours, theirs in zip(
        probes, *(rows.finish(each.cpu().numpy()) for each in (found, expected)), strict=True
    ):
        if wrong := _differences(ours, theirs):
            raise ArithmeticError(f"for {probe.dtype} it differs from plain torch in {', '.join(wrong)}")


def _probes() -> list[torch.Tensor]:
    """Ordinary numbers with every special one at their end, and arbitrary bits. No generator is used."""
    numel = math.prod(_PROBE_SHAPE)
    bits, probes = mix(torch.arange(numel, device="cpu")), []
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        ordinary = (bits % 100).to(dtype) / 7 - 3
        specials = [math.nan, math.inf, -math.inf, -0.0, torch.finfo(dtype).tiny / 2]
        ordinary[-len(specials) :] = torch.tensor(specials, dtype=dtype, device="cpu")
        probes.append(ordinary)
    probes += [bits.view(dtype)[:numel] for dtype in (torch.float32, torch.float64, torch.int64, torch.int8)]
    return [probe.view(_PROBE_SHAPE) for probe in probes]


def _differences(found: rows.Measurement, expected: rows.Measurement) -> list[str]:
    ours, theirs = found.summary, expected.summary

    def agrees(name: str) -> bool:
        if name.startswith(("mean", "rms", "projection")):
            return bool(abs(ours[name] - theirs[name]) <= 5e-6 * theirs["rms"])
        return bool(ours[name].tobytes() == theirs[name].tobytes())

    return [name for name in SUMMARY.names or () if not agrees(name)]
