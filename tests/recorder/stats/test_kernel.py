"""What only the C kernel has: threads, raw addresses, a capsule, and the chance of not being built."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest
import torch

from recorder import stats
from tests.recorder.stats import examples
from tests.recorder.stats.reference import assert_right
from tests.support import ROOT


@pytest.fixture(scope="module")
def large():
    return examples.elements(torch.float32, 1500 * 2100, "spiked").view(1500, 2100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_neither_threads_nor_layout_change_a_bit(kernel, large, dtype):
    large = large.to(dtype)
    results = set()
    for threads in (1, 2, 3, 1000):
        kernel.set_threads(threads)
        results |= {stats.measure(large), stats.measure(large.t().contiguous().t())}
    assert len(results) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_work_after_a_fork(kernel, large):
    kernel.set_threads(3)
    arguments = large.data_ptr(), stats.plan_for(large.dtype, large.shape, large.stride())
    expected = stats.measure_dense(*arguments)
    if (child := os.fork()) == 0:
        os._exit(7 if stats.measure_dense(*arguments) == expected else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_unaligned_memory(kernel):
    for dtype in (torch.float32, torch.float16, torch.float64):
        tensor = examples.elements(dtype, 3000, "normal")
        shifted = torch.frombuffer(bytearray(b"x" + tensor.numpy().tobytes()), dtype=dtype, offset=1)
        assert stats.measure(shifted) == stats.measure(tensor)


def test_bad_arguments_are_refused(kernel):
    plan = stats.plan_for(torch.float32, (3,), (1,))
    with pytest.raises(ValueError, match="no memory"):
        stats.measure_dense(0, plan)
    for arguments in ((8, None), ("8", plan), (8,), (8, kernel.MEASURE)):
        with pytest.raises(TypeError):
            stats.measure_dense(*arguments)
    for shape, strides in (((-1,), (1,)), ((2,), (-1,)), ((2**40, 2**40), (0, 0)), ((2,), (2**62,))):
        assert stats.plan_for(torch.float32, shape, strides) is None
    assert stats.plan_for(torch.float8_e5m2, (3,), (1,)) is None


def test_another_extension_can_call_through_the_capsule(kernel):
    pointer = ctypes.c_void_p
    find = ctypes.PYFUNCTYPE(pointer, ctypes.c_char_p, ctypes.c_int)(("PyCapsule_Import", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    measure = ctypes.PYFUNCTYPE(ctypes.c_bool, pointer, pointer, pointer)(find(b"recorder.stats._kernel.MEASURE", 0))

    class Result(ctypes.Structure):
        _fields_ = [("row", ctypes.c_uint64 * 16), ("kinds", ctypes.c_int), ("sizes", ctypes.c_double * 2)]

    tensor, result = examples.elements(torch.float32, 100, "spiked"), Result()
    plan = stats.plan_for(tensor.dtype, tensor.shape, tensor.stride())
    assert measure(tensor.data_ptr(), unwrap(plan, b"recorder.stats.plan"), ctypes.addressof(result))
    assert_right((bytes(result.row), result.kinds, *result.sizes), tensor)


@pytest.mark.parametrize("required", ["0", "1"])
def test_a_failed_compile_is_fatal_only_on_request(tmp_path, required):
    pytest.importorskip("setuptools")
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    environment = {**os.environ, "CC": "false", "NANANALYZE_REQUIRE_NATIVE": required}
    assert subprocess.run(command, cwd=ROOT, env=environment, capture_output=True).returncode == int(required)


def test_without_the_kernel_it_works_and_warns_once(tmp_path):
    shutil.copytree(ROOT / "recorder", tmp_path / "recorder", ignore=shutil.ignore_patterns("*.so"))
    program = """
import sys, torch
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from recorder import stats
stats.announce_backend(), stats.announce_backend()
print(stats.NATIVE, stats.plan_for(torch.float32, (2,), (1,)), stats.measure(torch.tensor([2.0, 3.0]))[1:])
"""
    environment = {**os.environ, "NANANALYZE_NATIVE": "1"}
    command = [sys.executable, "-W", "always", "-c", program]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout == "False None (0, 3.0, 2.0)\n"
    assert result.stderr.count("C kernel is missing") == 1
