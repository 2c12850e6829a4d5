"""Uses the Triton kernel where it is installed and has been seen to agree with plain torch."""

import importlib.util
import math
import os
from typing import Final

import torch

from recorder.stats import in_torch, rows
from recorder.stats.patterns import mix
from recorder.tracefile.messages import warn
from recorder.tracefile.schema import SUMMARY

_FLOATS: Final = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES: Final = frozenset((*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
_PROBE_SHAPE: Final = (37, 24, 22)  # enough for several programs, and not a whole number of blocks


class CheckedKernel:
    def __init__(self) -> None:
        self._usable: bool | None = None
        self._checked: set[tuple[torch.device, torch.dtype, bool]] = set()

    def write(self, tensor: torch.Tensor, row: torch.Tensor) -> bool:
        """Fill `row` from a plain dense tensor. False leaves that to the caller."""
        if self._usable is None:
            self._usable = os.environ.get("NANANALYZE_TRITON") != "0" and importlib.util.find_spec("triton") is not None
        if not self._usable or tensor.dtype not in DTYPES or not tensor.numel():
            return False
        variant = (tensor.device, tensor.dtype, tensor.is_contiguous())
        try:
            from recorder.stats import triton_launch

            if variant not in self._checked:
                _check(*variant)
                self._checked.add(variant)
            triton_launch.write_dense(tensor, row)
        except torch.OutOfMemoryError:  # no fault of the kernel's
            raise
        except Exception as error:  # Triton compiles at run time, which can fail in any way
            self._usable = False
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            warn(f"dropped the Triton kernel ({reason}). Plain torch takes over, and is slower.")
        return self._usable


def _check(device: torch.device, dtype: torch.dtype, contiguous: bool) -> None:
    from recorder.stats import triton_launch

    for probe in _probes(dtype):
        probe = probe.to(device) if contiguous else probe.to(device).permute(2, 1, 0)
        both = torch.zeros((2, rows.WIDTH), dtype=torch.int64, device=device)
        triton_launch.write_dense(probe, both[0])
        in_torch.write_dense(probe, both[1])
        if wrong := _differences(*rows.finish(both.cpu().numpy())):
            raise ArithmeticError(f"for {dtype} it differs from plain torch in {', '.join(wrong)}")


def _probes(dtype: torch.dtype) -> list[torch.Tensor]:
    """Ordinary numbers with every special one among them, and arbitrary bits. No generator is used."""
    numel = math.prod(_PROBE_SHAPE)
    bits = mix(torch.arange(numel, device="cpu"))
    ordinary = (bits % (2 if dtype == torch.bool else 100)).to(dtype)
    if dtype.is_floating_point:
        ordinary = ordinary / 7 - 3
        specials = [math.nan, math.inf, -math.inf, -0.0, torch.finfo(dtype).tiny / 2]
        ordinary[-len(specials) :] = torch.tensor(specials, dtype=dtype, device="cpu")
    arbitrary = [] if dtype == torch.bool else [bits.view(dtype)[:numel]]
    return [probe.view(_PROBE_SHAPE) for probe in (ordinary, *arbitrary)]


def _differences(found: rows.Measurement, expected: rows.Measurement) -> list[str]:
    ours, theirs = found.summary, expected.summary

    def agrees(name: str) -> bool:
        if name.startswith(("mean", "rms", "projection")):
            return bool(abs(ours[name] - theirs[name]) <= 1e-6 * theirs["rms"])
        return bool(ours[name].tobytes() == theirs[name].tobytes())

    return [name for name in SUMMARY.names or () if not agrees(name)]
