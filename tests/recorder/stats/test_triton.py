"""What can be known of the Triton kernel without a GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


def test_under_the_interpreter():
    command = [sys.executable, "-m", "tests.recorder.stats.interpreted"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("setting", "is_used"), [("0", True), ("1", False)])
def test_a_users_interpreter_turns_it_off(setting, is_used):
    program = "from recorder.stats.device_kernels import LOADERS; print(LOADERS['cuda']() is not None)"
    environment = {**os.environ, "TRITON_INTERPRET": setting}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == f"{is_used}\n"


@pytest.mark.parametrize("name", ["read_parts", "join_parts"])
def test_it_compiles_for_sm_90(name):
    import triton
    from triton.backends.compiler import GPUTarget

    from recorder.stats import triton_kernels, triton_launch

    kernel = getattr(triton_kernels, name)
    types = {"table": "*i64", "parts": "*i64", "results": "*i64", "keys": "*i32", "signs": "*fp32"}
    types |= {"byte_values": "*fp64", "job_count": "i32", "count": "i32"}
    known = {"VERSION": triton_kernels.VERSION, "TILE": triton_launch.JOIN_TILE}
    constants = {each: known[each] for each in kernel.arg_names if each in known}
    signature = {each: types.get(each, "constexpr") for each in kernel.arg_names}
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if "*" in kind}
    warps = triton_launch.READ_WARPS if name == "read_parts" else triton_launch.JOIN_WARPS
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})

    assert compiled.asm["cubin"].startswith(b"\x7fELF")
