"""The kinds of tensor that mislead or crash an ordinary reduction, measured where the recorder measures them."""

import math
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from recorder import stats
from tests.recorder.stats import examples
from tests.recorder.stats.reference import assert_right, unpack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def measure_in_handler(tensor):
    measurements = []

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):  # spares the import of Dynamo
            return False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with torch._C._DisableTorchDispatch():
                measurements.append(stats.measure(tensor))
            return func(*args, **(kwargs or {}))

    with Mode():
        torch.empty(1)
    return measurements[0]


def shrunk(nbytes):
    tensor = torch.ones(100_000)
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(3)


UNREADABLE = {
    "freed": lambda: shrunk(0),
    "shrunk": lambda: shrunk(399_999),
    "meta": lambda: torch.ones(3, device="meta"),
    "fake": fake,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "wrapper": lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    "functional": lambda: torch._to_functional_tensor(torch.ones(3)),
    "batched": lambda: torch._C._functorch._add_batch_dim(torch.ones(3, 2), 0, 1),
    "bits": lambda: torch.zeros(4, dtype=torch.uint8).view(torch.bits8),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_cannot_be_read_is_not_measured(kind):
    tensor = UNREADABLE[kind]()
    assert measure_in_handler(tensor) is None


def test_a_zero_tensor_is_all_zeros():
    assert_right(measure_in_handler(torch._efficientzerotensor((5, 7))), torch.zeros(5, 7))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz], ids=str)
def test_fp8(dtype):
    for tensor in examples.layouts(examples.elements(dtype, 6000, "bits")):
        assert_right(measure_in_handler(tensor), tensor)


def test_lazy_conjugation_and_negation_are_applied():
    z = torch.complex(torch.arange(5.0), torch.arange(1.0, 6.0))
    assert measure_in_handler(z.conj()) == stats.measure(z.conj_physical()) != stats.measure(z)
    assert z.conj().imag.is_neg()
    assert_right(measure_in_handler(z.conj().imag), -torch.arange(1.0, 6.0))


def test_complex_numbers_are_counted_whole_and_summed_by_parts():
    parts = [[1, 0], [0, 0], [math.nan, math.nan], [-math.inf, math.inf], [0, -math.inf], [0, -3]]
    summary = unpack(measure_in_handler(torch.view_as_complex(torch.tensor(parts))))
    assert [summary[name] for name in ("nan", "pos_inf", "neg_inf", "zero", "min", "max")] == [1, 1, 1, 1, -3, 1]
    assert summary["mean"] == pytest.approx(-2 / 7)


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "hybrid": lambda dense: dense.to_sparse(1),
    "uncoalesced": lambda dense: torch.sparse_coo_tensor(
        dense.to_sparse().indices().repeat(1, 2), dense.to_sparse().values().repeat(2) / 2, dense.shape
    ),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
}


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_tensor_has_the_summary_of_its_dense_form(layout):
    dense = examples.elements(torch.float32, 6000, "normal").view(60, 100).relu()
    dense[3, 4], dense[5] = math.nan, 0
    for tensor in (dense, torch.zeros(4, 4)):
        assert_right(measure_in_handler(SPARSE[layout](tensor)), tensor)


def test_a_sparse_tensor_is_never_made_dense():
    summary = unpack(measure_in_handler(torch.sparse_coo_tensor([[5], [7]], [2j], (10**6, 10**6))))
    assert (summary["zero"], summary["min"], summary["max"]) == (10**12 - 1, 0, 2)


def test_a_subclass_is_measured_without_running_its_code():
    class Hostile(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    assert_right(measure_in_handler(torch.ones(3).as_subclass(Hostile)), torch.ones(3))


def test_too_many_dimensions_for_the_kernel_are_still_measured():
    tensor = torch.arange(2.0**17).view([2] * 17).permute(*reversed(range(17)))
    assert stats.plan_for(tensor.dtype, tensor.shape, tensor.stride()) is None
    assert_right(stats.measure(tensor), tensor)


def test_measuring_leaves_autograd_and_the_generator_alone(measure):
    leaf = torch.ones(4, 4, dtype=torch.float64, requires_grad=True)
    tensors = [leaf, (leaf * 2).t()]
    before = torch.autograd._get_sequence_nr(), torch.get_rng_state().tolist(), leaf._version
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [measure(tensor)[2] for tensor in tensors] == [1, 2]
    assert (torch.autograd._get_sequence_nr(), torch.get_rng_state().tolist(), leaf._version) == before


def test_the_ambient_modes_change_nothing(measure):
    tensor = examples.elements(torch.float32, 3000, "spiked")
    expected = measure(tensor)
    for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
        with mode:
            assert measure(tensor) == expected
