"""Summaries that a device computes, many at a time."""

import pytest
import torch

from recorder import stats
from recorder.stats import device_kernels, jobs
from tests.devices.accelerator import cost_of
from tests.recorder.stats import examples
from tests.recorder.stats.reference import assert_right, assert_same

pytestmark = pytest.mark.filterwarnings("error:nananalyze")


def start(tensors):
    return stats.start([stats.Elements.of(tensor) for tensor in tensors])


def measure_together(tensors):
    flight = start(tensors)
    flight.wait()
    return flight.measurements()


@pytest.fixture
def kernel(device, monkeypatch):
    """Sets the device's kernel to what a function makes of the real one."""
    real = device_kernels.LOADERS[device]()
    device_kernels.kernel_for.cache_clear()
    yield lambda change: monkeypatch.setitem(device_kernels.LOADERS, device, lambda: change(real))
    device_kernels.kernel_for.cache_clear()


@pytest.mark.parametrize("has_kernel", [True, False])
def test_every_dtype_and_layout_matches_the_reference(device, kernel, has_kernel):
    kernel(lambda real: real if has_kernel else None)
    tensors, numbers = list(examples.for_devices(device)), list(examples.complex_numbers(device))

    for measurement, tensor in zip(measure_together(tensors), tensors, strict=True):
        assert_right(measurement, tensor)
    for measurement, tensor in zip(measure_together(numbers), examples.complex_numbers("cpu"), strict=True):
        assert_same(measurement, stats.measure(tensor))


def test_a_batch_takes_four_launches_and_no_wait(device):
    dtypes = torch.float32, torch.float64, torch.float8_e4m3fn, torch.uint64, torch.complex64, torch.bool
    tensors = [torch.ones(size).to(dtype).to(device) for dtype in dtypes for size in (0, 2, 5000)]
    measure_together(tensors)

    assert cost_of(lambda: start(tensors)) == (4, 0)


def test_a_wrong_kernel_is_dropped_with_one_warning(device, kernel):
    def wrong(real):
        def launch(table, part_count, results):
            real(table, part_count, results)
            results[:, 3] += 1

        return launch

    kernel(wrong)
    tensor = torch.eye(5).to(device)
    with pytest.warns(RuntimeWarning, match="differs from plain torch in zero") as caught:
        for _ in range(2):
            assert_right(stats.measure(tensor), tensor)
    assert len(caught) == 1


def test_a_freed_tensor_leaves_its_neighbours_right(device):
    tensors = [torch.full((3,), number).to(device) for number in (1.0, 2.0, 3.0)]
    batch = [stats.Elements.of(tensor) for tensor in tensors]
    tensors[1].untyped_storage().resize_(0)
    flight = stats.start(batch)
    flight.wait()

    assert [each and each.peak for each in flight.measurements()] == [1, None, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("fill", ["normal", "spiked", "constant", "ramp"])
def test_large_tensors_agree_with_the_cpu(fill):
    for dtype in [dtype for dtype in jobs.KINDS if dtype.itemsize > 1 and dtype.is_signed]:
        flat = examples.elements(dtype, 33 * 520 * 4 * 256, fill)
        views = [
            [each, each.view(33, 520, 16, 64).transpose(1, 2), each.view(-1, 3 * 64)[:, 64:128], each.view(528, -1).t()]
            for each in (flat, flat.cuda())
        ]
        for measurement, tensor in zip(measure_together(views[1]), views[0], strict=True):
            assert_same(measurement, stats.measure(tensor))


@pytest.mark.gpu
def test_a_tensor_of_more_than_2_to_the_31_elements():
    tensor = torch.ones(2**31 + 2048, dtype=torch.bfloat16, device="cuda")
    tensor[-1], tensor[2**31 + 5] = 7, float("nan")

    for measurement in measure_together([tensor, tensor.view(-1, 2048).t()]):
        assert (measurement.counts, measurement.peak, measurement.floor) == ((1, 0, 0), 7, 1)
