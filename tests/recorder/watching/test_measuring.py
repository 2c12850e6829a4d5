"""The norms that `watch` judges a step by, from C and from torch."""

import math

import pytest
import torch

from recorder.capture.fastpath import twins
from recorder.internals.private import Unobserved
from recorder.watching import measuring

LAYOUTS = {
    "offset": lambda x: x.flatten()[3:-5],
    "transposed": lambda x: x.transpose(0, 3),
    "strided": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(9, -1, -1, -1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "scalar": lambda x: x[1, 1, 1, 1],
    "parameter": torch.nn.Parameter,
    "negated": torch._neg_view,
    "unaligned": lambda x: torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1),
    "sparse": lambda x: x.relu().to_sparse(),
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float64": torch.Tensor.double,
}


@pytest.fixture(autouse=True, params=["c", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(measuring, "cpu_norms", lambda tensors: [None] * len(tensors))
    elif not twins.ENABLED:
        pytest.skip("the C extensions are not in use")
    else:
        assert measuring.cpu_norms([torch.tensor([3.0, 4.0])]) == [5]


def norms(*tensors):
    with Unobserved():
        return measuring.norms(tensors)


def exact(tensors):
    return [float(tensor.detach().to_dense().double().norm()) for tensor in tensors]


def test_every_length():
    tensors = [torch.randn(size) for size in (*range(70), 4095, 4096, 4097, 8229, 2**21 + 3)]
    assert norms(*tensors) == pytest.approx(exact(tensors), rel=1e-3)


def test_every_layout_keeps_its_place():
    tensors = [make(torch.randn(4, 5, 6, 8) * scale) for scale, make in enumerate(LAYOUTS.values(), 1)]
    assert norms(*tensors) == pytest.approx(exact(tensors), rel=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_element_is_seen_anywhere(bad):
    for place in (*range(40), *range(2040, 2110), *range(4090, 4140)):
        tensor = torch.ones(4140)
        tensor[place] = bad
        before, whole, after = norms(tensor[:place], tensor, tensor[place + 1 :])
        assert (math.isfinite(before), math.isfinite(whole), math.isfinite(after)) == (True, False, True)


def test_tensors_with_nothing_to_read():
    freed = torch.ones(100)[10:]
    freed.untyped_storage().resize_(0)
    others = torch.empty(5, device="meta"), torch.arange(5), torch._efficientzerotensor(5)
    assert norms(freed, *others) == [0, 0, 0, 0]
