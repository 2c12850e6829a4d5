"""Sparse tensors of every layout against the reference, which is given their dense form."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recorder import stats
from recorder.stats import sparse_in_torch
from recorder.stats.entries import entries_of
from tests.recorder.stats import examples
from tests.recorder.stats.conftest import kernel_using
from tests.recorder.stats.reference import COMPLEX, DTYPES, FLOATS, WORDS, assert_right, unpack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ADDABLE = [dtype for dtype in (*DTYPES, *COMPLEX) if dtype not in (torch.uint16, torch.uint32, torch.uint64)]
BY_COLUMNS, IN_BLOCKS = (torch.sparse_csc, torch.sparse_bsc), (torch.sparse_bsr, torch.sparse_bsc)


def fail(error):
    raise error


@pytest.fixture(params=["avx2", "portable", "torch"])
def measure(request):
    if request.param == "torch":
        yield lambda tensor: sparse_in_torch.measure(entries_of(tensor))
    else:
        for _ in kernel_using(request.param):
            from recorder.stats import sparse_in_kernel

            sparse_in_kernel._merged.clear()
            yield lambda tensor: stats.measure(tensor, fail)


def place(values, places, count):
    """`count` rows, each the sum in stored order of the rows of `values` that have its place. It keeps a lone -0."""
    parts = (torch.view_as_real(values) if values.is_complex() else values).contiguous()
    dense, words = parts.new_zeros((count, *parts.shape[1:])), WORDS[parts.element_size()]
    left, is_first = np.arange(len(places)), True
    while len(left):
        rows, firsts = np.unique(places[left], return_index=True)
        some = parts.view(words)[left[firsts]].view(parts.dtype)
        dense.view(words)[rows] = (some if is_first else dense[rows] + some).view(words)
        left, is_first = np.delete(left, firsts), False
    return torch.view_as_complex(dense) if values.is_complex() else dense


def draw_sizes(draw, count, room):
    sizes = []
    for _ in range(count):
        most = room // math.prod(size or 1 for size in sizes)
        sizes.append(draw(st.sampled_from([size for size in (1, 2, 3, 5, 16, 33, 48, 100, 1030, 0) if size <= most])))
    return sizes


def draw_places(draw, count, batches=1):
    """Each batch's places among `count`, and whether any comes twice."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    stored = math.ceil(count * draw(st.sampled_from([0.3, 1, 0.01, 0])))
    order = draw(st.sampled_from(["sorted", "shuffled", "repeated"]))
    places = [random.choice(count, stored, replace=order == "repeated") for _ in range(batches)]
    places = np.array(places, np.int64).reshape(batches, stored)
    return np.sort(places) if order == "sorted" else places, order == "repeated"


def draw_values(draw, shape, will_be_added):
    dtype = draw(st.sampled_from([torch.float32] * 3 + (ADDABLE if will_be_added else DTYPES + COMPLEX)))
    fill = draw(st.sampled_from(examples.FILLS))
    if will_be_added and (dtype.is_floating_point or dtype.is_complex) and fill in ("bits", "spiked", "constant"):
        fill = "ramp"  # the bits of a sum that is nan are left to the processor
    values = examples.elements(dtype, math.prod(shape), fill, draw(st.integers(0, 2**16)))
    return values.view(shape[::-1]).permute(*reversed(range(len(shape)))) if draw(st.booleans()) else values.view(shape)


@st.composite
def coordinate_tensors(draw):
    shape = draw_sizes(draw, draw(st.integers(0, 4)), 40_000)
    ndim = draw(st.integers(0, len(shape)))
    (places,), repeats = draw_places(draw, count := math.prod(shape[:ndim]))
    values = draw_values(draw, (len(places), *shape[ndim:]), repeats)
    indices = torch.empty((len(places), ndim), dtype=torch.int64).t()
    for dim in range(ndim):
        indices[dim] = torch.from_numpy(places // max(math.prod(shape[dim + 1 : ndim]), 1) % max(shape[dim], 1))
    sparse = torch.sparse_coo_tensor(indices.contiguous() if draw(st.booleans()) else indices, values, shape)
    return sparse, place(values, places, count).view(shape)


@st.composite
def compressed_tensors(draw):
    layout = draw(st.sampled_from(stats.SPARSE[1:]))
    batch = draw(st.sampled_from([(), (), (3,), (2, 2)]))
    blocks = [(2, 2), (1, 3), (3, 16), (2, 37), (32, 48), (70, 20)]
    block = draw(st.sampled_from(blocks)) if layout in IN_BLOCKS else ()
    batches, (height, width) = math.prod(batch), block or (1, 1)
    lines, across, *dense = draw_sizes(draw, draw(st.integers(2, 3)), 60_000 // (batches * height * width))
    places, repeats = draw_places(draw, lines * across, batches)
    places = np.take_along_axis(places, np.argsort(places // max(across, 1), kind="stable"), 1)
    starts = np.array([np.searchsorted(some, np.arange(lines + 1) * across) for some in places])
    values = draw_values(draw, (*batch, places.shape[1], *block, *dense), repeats)
    everywhere = (places + np.arange(batches)[:, None] * lines * across).flatten()
    grid = place(values.reshape(places.size, height, width, math.prod(dense)), everywhere, batches * lines * across)
    grid = grid.view(batches, lines, across, *grid.shape[1:])
    grid = grid.transpose(1, 2) if layout in BY_COLUMNS else grid
    shape = (*batch, grid.shape[1] * height, grid.shape[2] * width, *dense)
    index_dtype = draw(st.sampled_from([torch.int64, torch.int32]))
    indices = [torch.tensor(each, dtype=index_dtype) for each in (starts, places % max(across, 1))]
    indices = [each.view(*batch, each.shape[1]) for each in indices]
    return torch.sparse_compressed_tensor(*indices, values, shape, layout=layout), grid.transpose(2, 3).reshape(shape)


@examples.search
@given(pair=coordinate_tensors() | compressed_tensors())
def test_any_sparse_tensor_has_the_summary_of_its_dense_form(measure, pair):
    assert_right(measure(pair[0]), pair[1])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.int8, torch.bool], ids=str)
def test_duplicates_add_up_as_in_to_dense(measure, dtype):
    places = torch.from_numpy(np.random.default_rng(0).integers(0, 50, (1, 400)))
    sparse = torch.sparse_coo_tensor(places, examples.elements(dtype, 1200, "normal").view(400, 3), (60, 3))
    assert_right(measure(sparse), sparse.to_dense())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_is_added_as_torch_adds_it(measure, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[every.isfinite()]
    for other in (every.roll(1), every.roll(1500), -every.roll(3), torch.full_like(every, math.inf)):
        sparse = torch.sparse_coo_tensor([[0, 0]], torch.stack([every, other]), (1, len(every)))
        assert_right(measure(sparse), every + other)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_duplicates_can_make_a_nan_an_inf_and_a_zero(measure, dtype):
    most = torch.finfo(dtype).max
    values = torch.tensor([math.inf, most, 2, math.nan, -math.inf, most, -2, 1], dtype=dtype)
    summary = unpack(measure(torch.sparse_coo_tensor([[0, 1, 2, 3] * 2], values, (4,))))
    assert [summary[name] for name in ("nan", "pos_inf", "neg_inf", "zero")] == [2, 1, 0, 1]


@pytest.mark.parametrize(("count", "width"), [(600_000, 1), (9000, 130), (3, 70_000)])
def test_duplicates_that_take_several_passes(measure, count, width):
    places = np.random.default_rng(0).integers(0, count - 1, count)
    values = examples.elements(torch.float32, count * width, "normal").view(count, width)
    sparse = torch.sparse_coo_tensor(torch.from_numpy(places)[None], values, (count, width))
    assert_right(measure(sparse), place(values, places, count))


def test_positions_that_all_fall_to_one_pass(measure):
    places = np.arange(900_000, dtype=np.uint64)
    places = places[places * np.uint64(0x9E3779B97F4A7C15) < 2**63][::-1].astype(np.int64)  # sparse_merge.c's hash
    values = examples.elements(torch.float32, len(places), "normal")
    sparse = torch.sparse_coo_tensor(torch.from_numpy(places)[None], values, (900_000,))
    assert_right(measure(sparse), sparse.to_dense())


def test_one_position_that_has_every_entry(measure):
    sparse = torch.sparse_coo_tensor(torch.ones(1, 1).long().expand(1, 30_000), torch.ones(1).expand(30_000, 80))
    assert_right(measure(sparse), torch.tensor([[0.0], [30_000.0]]).expand(2, 80))


def test_a_change_to_an_uncoalesced_tensor_is_noticed(measure):
    sparse = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,))
    changes = [lambda: None, sparse._values().neg_, lambda: sparse._indices()[0, :1].fill_(1)]
    for change in (*changes, lambda: sparse.sparse_resize_((9,), 1, 0)):
        change()
        assert_right(measure(sparse), sparse.to_dense())


def test_positions_near_the_end_of_an_int64(measure):
    side = 2**31 - 1
    sample = divmod(side**2 * 887 // 1009, side)
    summary = unpack(measure(torch.sparse_coo_tensor(list(zip(sample, (0, 5), strict=True)), [3.0, 4.0], (side, side))))
    assert [summary[name] for name in ("zero", "sample1", "sample2", "max")] == [side**2 - 2, 0, 3, 4]


MALFORMED = {
    "beyond": lambda: torch.sparse_coo_tensor([[0, 3]], [1.0, 2.0], (3,)),
    "negative": lambda: torch.sparse_coo_tensor([[-(2**63)], [1]], [1.0], (3, 3)),
    "beyond, late": lambda: torch.sparse_coo_tensor([[1, 0] * 2000 + [2**62]], torch.ones(4001), (3,)),
    "column": lambda: torch.sparse_csr_tensor([0, 1, 2], [0, 2], [1.0, 2.0], (2, 2)),
    "rows go back": lambda: torch.sparse_csr_tensor([0, 9, 2], [0, 1], [1.0, 2.0], (2, 2)),
    "rows end early": lambda: torch.sparse_csr_tensor([0, 1, 1], [0, 1], [1.0, 2.0], (2, 2)),
    "too few rows": lambda: torch.sparse_csr_tensor([0, 2], [0, 1], [1.0, 2.0], (2, 2)),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_indices_that_do_not_fit_are_refused(measure, kind):
    with pytest.raises((IndexError, ValueError), match="do not fit its shape"):
        measure(MALFORMED[kind]())


def test_values_that_were_freed_are_not_read():
    sparse = torch.ones(1000).to_sparse()
    sparse._values().untyped_storage().resize_(0)
    assert stats.measure(sparse) is None


def test_fp8_values():
    values = examples.elements(torch.float8_e4m3fn, 3, "normal")
    assert_right(stats.measure(torch.sparse_coo_tensor([[0, 1, 2]], values, (3,)), fail), values)


def test_autograd_and_the_ambient_modes_are_left_alone(measure):
    for sparse in (torch.eye(3).to_sparse_csr(), torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0])):
        sparse.requires_grad_()
        before, expected = torch.autograd._get_sequence_nr(), measure(sparse)
        for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
            with mode:
                assert measure(sparse) == expected
        assert torch.autograd._get_sequence_nr() == before
