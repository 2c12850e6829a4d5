"""Run by test_triton.py with TRITON_INTERPRET=1, which has to be set before Triton is imported."""

import torch

from recorder import stats
from recorder.stats import device_kernels, jobs, rows, triton_launch
from tests.recorder.stats import examples
from tests.recorder.stats.reference import assert_right, assert_same


def measure_together(tensors):
    placed = [(tensor.data_ptr(), jobs.job_for(stats.Extent(tensor))) for tensor in tensors]
    results = torch.empty((len(placed), rows.WIDTH), dtype=torch.int64)
    device_kernels.run(triton_launch.launch, placed, results)
    return zip(rows.finish(results.numpy()), tensors, strict=True)


def each_path_of_the_kernel_matches_the_reference():
    """The interpreter is slow, so `tests/devices` has the long list for a real GPU."""
    floats = [examples.elements(dtype, 1100, "normal").relu() for dtype in (torch.float32, torch.bfloat16, torch.half)]
    others = torch.float64, torch.int16, torch.uint64, torch.float8_e4m3fn
    tensors = [
        *floats,
        floats[1][:1088].view(17, 2, 32).transpose(0, 1),
        *(examples.elements(torch.float32, 1024, fill) for fill in ("spiked", "tiny")),
        *(examples.elements(dtype, 60, "bits").view(3, 4, 5).permute(2, 0, 1) for dtype in others),
        torch.cat([torch.full((1024,), 1e-300, dtype=torch.float64), torch.tensor([1e300, 0], dtype=torch.float64)]),
        torch.empty(0),
    ]
    for measurement, tensor in measure_together(tensors):
        assert_right(measurement, tensor)
    parts = examples.elements(torch.float32, 24, "spiked").view(3, 4, 2)
    for measurement, tensor in measure_together([torch.view_as_complex(parts).t()]):
        assert_same(measurement, stats.measure(tensor))


def the_interpreter_is_never_used_to_record():
    assert device_kernels.LOADERS["cuda"]() is None


if __name__ == "__main__":
    each_path_of_the_kernel_matches_the_reference()
    the_interpreter_is_never_used_to_record()
