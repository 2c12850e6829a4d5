"""Facts about the run that can explain a difference between two: versions, device, seeds and flags."""

import platform
import sys
from typing import Any

import torch

from recorder import stats

_LIBRARIES = ("numpy", "transformers", "lightning", "pytorch_lightning", "accelerate", "deepspeed", "triton")


def describe_setup() -> dict[str, Any]:
    """Never starts CUDA, and reads no environment variable."""
    libraries = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    on_gpu = torch.cuda.is_initialized()
    return {
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), **libraries}
        | ({"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if on_gpu else {}),
        "device": {
            "machine": platform.machine(),
            "cpu": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name() if on_gpu else None,
            "summaries": "native" if stats.NATIVE else "torch",
        },
        "seeds": {"torch": torch.initial_seed(), "cuda": torch.cuda.initial_seed() if on_gpu else None},
        "flags": {name: _read_flag(read) for name, read in _FLAGS.items()},
    }


_FLAGS = {
    "deterministic": torch.are_deterministic_algorithms_enabled,
    "cudnn_deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn_benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "matmul_tf32": lambda: torch.backends.cuda.matmul.allow_tf32,
    "matmul_precision": torch.get_float32_matmul_precision,
    "default_dtype": lambda: str(torch.get_default_dtype()).removeprefix("torch."),
}


def _read_flag(read: Any) -> Any:
    try:
        return read()
    except RuntimeError:  # the old TF32 getters raise once the newer `fp32_precision` has been set
        return f"fp32_precision={getattr(torch.backends.cuda.matmul, 'fp32_precision', 'unknown')}"
