"""What can be known of the Triton kernel without a GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


def test_under_the_interpreter():
    command = [sys.executable, "-m", "tests.recorder.stats.interpreted"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def compile_for_sm_90(kernel, pointers, constants):
    import triton
    from triton.backends.compiler import GPUTarget

    from recorder.stats.triton_launch import WARPS

    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": WARPS})


@pytest.mark.parametrize(
    ("dtype", "strided", "large", "fixed"),
    [
        (torch.float32, False, False, {"numel": 1}),  # Triton turns an argument of 1 into a constant
        (torch.bfloat16, True, False, {}),
        (torch.float64, True, True, {}),
    ],
    ids=str,
)
def test_the_pass_compiles_for_sm_90(dtype, strided, large, fixed):
    import triton.language as tl

    from recorder.stats import triton_kernels, triton_launch

    pointers = {"data": f"*i{8 * dtype.itemsize}", "parts": "*i64", "keys": "*i64", "signs": "*fp32"}
    pointers |= {"scale_address": "*fp64", "numel": "i64" if large else "i32"}
    constants = {"ELEMENT": triton_launch.ELEMENT_TYPES[dtype], "STRIDED": strided, **fixed}
    constants["POSITION"] = tl.int64 if large else tl.int32
    if dtype != torch.float64:
        constants["scale_address"] = None
    assert compile_for_sm_90(triton_kernels.read_part, pointers, constants).asm["cubin"].startswith(b"\x7fELF")


def test_the_join_compiles_for_sm_90():
    from recorder.stats import triton_kernels, triton_launch

    pointers, constants = {"parts": "*i64", "row": "*i64"}, {"MOST": triton_launch.MOST_PROGRAMS}
    assert compile_for_sm_90(triton_kernels.join_parts, pointers, constants).asm["cubin"].startswith(b"\x7fELF")
