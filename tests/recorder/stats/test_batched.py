"""Summaries through a device buffer: on the CPU always, and on a GPU where there is one."""

import importlib.util

import pytest
import torch

from recorder import stats
from recorder.stats import cuda, in_torch, rows
from tests.recorder.stats import examples
from tests.recorder.stats.reference import assert_right, unpack

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


@pytest.mark.filterwarnings("error:nananalyze dropped")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_used_buffer_is_filled_again_and_read_back_at_once(device):
    tensors = list(examples.for_devices(device))
    buffer = stats.new_buffer(len(tensors) + 5, device)
    for batch in (tensors, tensors[::-1]):
        assert all(stats.measure_into(tensor, row) for tensor, row in zip(batch, buffer, strict=False))
        for measurement, tensor in zip(stats.read_back(buffer, len(batch)), batch, strict=True):
            assert_right(measurement, tensor)
    assert stats.read_back(buffer, 0) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.bool], ids=str)
def test_plain_torch_never_asks_the_device_for_a_value(dtype):
    """A meta tensor has no values, so anything that would wait for one raises."""
    row = torch.empty(rows.WIDTH, dtype=torch.int64, device="meta")
    in_torch.write_dense(torch.empty(30, 50, dtype=dtype, device="meta").t(), row)
    assert row._version > 0


def test_a_buffer_made_in_inference_mode_can_be_written_outside_it():
    with torch.inference_mode():
        buffer = stats.new_buffer(1, "cpu")
    assert stats.measure_into(torch.ones(2), buffer[0])


def test_sparse_tensors_and_other_devices_are_refused():
    assert not stats.measure_into(torch.eye(2).to_sparse(), stats.new_buffer(1, "cpu")[0])
    assert not stats.measure_into(torch.eye(2), stats.new_buffer(1, "meta")[0])


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("dtype", sorted(cuda.DTYPES, key=str), ids=str)
def test_triton_passes_its_check_and_reads_a_large_tensor(dtype):
    tensor = examples.elements(dtype, 4100 * 4200, "spiked").cuda().view(4100, 4200)
    kernel, buffer = cuda.CheckedKernel(), stats.new_buffer(2, "cuda")
    assert kernel.write(tensor, buffer[0])
    assert kernel.write(tensor.t().contiguous().t(), buffer[1])
    found, expected = stats.read_back(buffer, 2), unpack(stats.measure(tensor.cpu()))
    exact = ["nan", "pos_inf", "neg_inf", "zero", "min", "max", "fingerprint"]
    assert [unpack(measurement)[exact] == expected[exact] for measurement in found] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_a_summary_follows_its_stream_and_does_not_wait(dtype):
    tensor, buffer = torch.ones(2**20, dtype=dtype, device="cuda"), stats.new_buffer(1, "cuda")
    assert stats.measure_into(tensor, buffer[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        tensor.mul_(3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert stats.measure_into(tensor, buffer[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert stats.read_back(buffer, 1)[0][2] == 3
