"""Every backend against the reference, and what the definition promises."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given

from recorder import stats
from tests.recorder.stats import examples
from tests.recorder.stats.reference import COMPLEX, DTYPES, FLOATS, WORDS, assert_right, signs, unpack

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def projections(measurement):
    return np.array([unpack(measurement)[f"projection{k}"] for k in range(4)])


@examples.search
@given(tensor=examples.tensors())
def test_any_tensor_matches_the_reference_whatever_its_layout(measure, tensor):
    measurement = measure(tensor)
    assert_right(measurement, tensor)
    assert measurement == measure(examples.contiguous(tensor))


@examples.search
@given(tensor=examples.tensors(COMPLEX))
def test_any_complex_tensor_matches_the_reference_conjugated_or_not(measure, tensor):
    measurement = measure(tensor)
    assert_right(measurement, tensor)
    packed = examples.contiguous(torch.view_as_real(tensor)).clone(memory_format=torch.contiguous_format)
    assert measurement == measure(torch.view_as_complex(packed))
    words = packed.view(WORDS[packed.element_size()])
    words[..., 1] ^= torch.iinfo(words.dtype).min
    if measure is stats.measure or not packed.isnan().any():  # torch's conjugation may change a nan's bits
        assert measure(tensor.conj()) == measure(torch.view_as_complex(packed))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_every_pair_of_special_parts(measure, dtype):
    limits = torch.finfo(dtype)
    parts = [0.0, -0.0, 1.0, limits.tiny * limits.eps, limits.min, math.inf, -math.inf, math.nan, -math.nan]
    pairs = torch.tensor(list(itertools.product(parts, parts)), dtype=dtype.to_real())
    for tensor in (*pairs, pairs.repeat(300, 1)):
        assert_right(measure(torch.view_as_complex(tensor)), torch.view_as_complex(tensor))


@pytest.mark.parametrize("dtype", DTYPES + COMPLEX, ids=str)
def test_every_dtype_in_every_layout(measure, dtype):
    for tensor in examples.layouts(examples.elements(dtype, 6000, "bits")):
        assert_right(measure(tensor), tensor)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_magnitude(measure, dtype):
    for seed, fill in enumerate(examples.FILLS):
        tensor = examples.elements(dtype, 17_001, fill, seed)
        assert_right(measure(tensor), tensor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float(measure, dtype):
    for tensor in torch.arange(-(2**15), 2**15).short().view(dtype).split(4096):
        assert_right(measure(tensor), tensor)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, size) for size in (8e37, 1e19, 1e-14, 1e-20, 1e-30)]
    + [(torch.float64, size) for size in (4e307, 1e-300)],
)
def test_extreme_values_have_the_right_rms(measure, dtype, size):
    summary = unpack(measure(torch.tensor([3 * size, -4 * size], dtype=dtype).repeat(40_000)))
    assert [summary["rms"] / size, summary["mean"] / size] == pytest.approx([math.sqrt(12.5), -0.5], rel=1e-5)


def test_the_patterns_never_change(measure):
    """Traces are compared across versions."""
    measurement = measure(torch.arange(4096.0) % 7)
    assert unpack(measurement)["fingerprint"] == 0x31AF4107A4A6D212
    assert list(projections(measurement) * 4096) == [-37, -13, 159, -115]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8], ids=str)
def test_each_flipped_bit_and_each_pair_of_flipped_signs_has_its_own_fingerprint(measure, dtype):
    words = torch.zeros(1030, dtype=WORDS[dtype.itemsize])
    sign = torch.iinfo(words.dtype).min
    places = [0, 1, 8, 1023, 1024, 1029]
    flips = [([place], bit) for place in places for bit in [sign, *(2**n for n in range(8 * dtype.itemsize - 1))]]
    flips += [(list(pair), sign) for pair in itertools.combinations(places, 2)]
    changed = [words.index_fill(0, torch.tensor(where), bit) for where, bit in flips]
    tensors = [words, words[1:], *changed]
    assert len({unpack(measure(tensor.view(dtype)))["fingerprint"] for tensor in tensors}) == len(tensors)


@pytest.mark.parametrize("shape", [(64, 1024), (16, 4096), (512, 64), (128, 768)], ids=str)
def test_no_two_rows_or_columns_share_their_signs(shape):
    patterns = np.stack([signs(math.prod(shape), k).reshape(shape) for k in range(4)], axis=2)
    for lines in (patterns, patterns.swapaxes(0, 1)):
        assert len({line.tobytes() for line in lines}) == len(lines)


def test_swapped_rows_move_the_projections_far_more_than_rounding():
    tensor = examples.elements(torch.float32, 512 * 1024, "normal").view(512, 1024)
    exact = projections(stats.measure(tensor))
    rounding = np.linalg.norm(projections(stats.measure(tensor.bfloat16())) - exact)
    for row in (1, 2, 8, 256):
        swapped = tensor.clone()
        swapped[[0, row]] = tensor[[row, 0]]
        assert np.linalg.norm(projections(stats.measure(swapped)) - exact) > 10 * rounding


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_only_float64_keeps_long_mantissas(measure, dtype):
    measurement = measure(examples.elements(dtype, 999, "normal"))
    numbers = np.array([unpack(measurement)["mean"], unpack(measurement)["rms"], *projections(measurement)])
    assert (numbers.astype(np.float32) == numbers).all() == (dtype != torch.float64)


def test_denormals_are_not_zeros_when_torch_flushes_them(measure):
    tensor = torch.tensor([1e-40, 0.0, 1.0])
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        zeros, still_flushing = unpack(measure(tensor))["zero"], (tensor * 2)[0].view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert (zeros, still_flushing) == (1, True)
