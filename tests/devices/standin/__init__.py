"""A real accelerator for torch, which needs no hardware. Importing this makes it the process's accelerator for good."""

import ctypes
import hashlib
import subprocess
import types
from contextlib import nullcontext
from pathlib import Path

import torch
from filelock import FileLock

from recorder.stats import device_kernels, jobs, patterns
from tests.devices.standin import kernels as kernels
from tests.support import ROOT

NAME = "standin"
_LAUNCHES_PER_BATCH = 2  # as the Triton kernels take


class Gauges(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in "launches waits used peak limit drains lag failed".split())


def _built(source, optimization):
    """Compiled once for each source and torch."""
    source, home = Path(__file__).with_name(source), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = ROOT / "build" / NAME / f"{source.stem}-{digest}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            command = ["g++", "-std=c++20", optimization, "-w", "-shared", "-fPIC", f"-I{home}/include", source]
            linked = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, *linked, "-o", library.with_suffix(".part")], check=True)
            library.with_suffix(".part").rename(library)
    return ctypes.CDLL(str(library))


_device, _summaries = _built("device.cpp", "-O0"), _built("summaries.cpp", "-O2")
_device.standin_launch.restype = ctypes.c_bool
gauges = Gauges.in_dll(_device, "standin_gauges")


def _summarise(table, part_count, results):
    if not all(_device.standin_launch() for _ in range(_LAUNCHES_PER_BATCH)):
        raise RuntimeError("stand-in error: device-side assert triggered")
    addresses = [ctypes.c_void_p(each.data_ptr()) for each in (table, results, *_constants)]
    _summaries.standin_summarise(addresses[0], ctypes.c_long(len(table)), *addresses[1:])


_constants = jobs.constants(patterns.tables_on(torch.device("cpu")))
device_kernels.LOADERS[NAME] = lambda: _summarise

_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda device: nullcontext(),
    synchronize=lambda device=None: torch.accelerator.current_stream().synchronize(),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    # Its kernels draw from the CPU's generator.
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    mem_get_info=lambda device=None: (max(gauges.limit - gauges.used, 0), gauges.limit),
    memory_stats=lambda device=None: {
        "reserved_bytes.all.current": gauges.used if gauges.limit else 0,
        "allocated_bytes.all.peak": gauges.peak,
    },
)
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _module)
torch.utils.generate_methods_for_privateuse1_backend()
