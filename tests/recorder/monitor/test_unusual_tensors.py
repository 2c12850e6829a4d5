"""No kind of tensor, as a buffer, a frozen weight, a gradient or an argument, keeps a bad step from being skipped."""

import math

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import recorder
from tests.recorder.watching.test_changing_models import BAD, GOOD, skipping, training_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::recorder.RecorderWarning")


class Opaque(torch.Tensor):
    """A wrapper with no memory of its own, which does not say what it wraps."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def freed():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return tensor


RAGGED = [torch.ones(2), torch.ones(3)]
KINDS = {
    "sparse": lambda: torch.eye(3).to_sparse(),
    "sparse csr": lambda: torch.eye(3).to_sparse_csr(),
    "meta": lambda: torch.eye(3, device="meta"),
    "inference": torch.inference_mode()(lambda: torch.ones(3)),
    "conjugate": lambda: torch.ones(3, dtype=torch.complex64).conj(),
    "complex32": lambda: torch.ones(3, dtype=torch.complex32),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "float8": lambda: torch.ones(3).to(torch.float8_e4m3fn),
    "bits": lambda: torch.ones(3, dtype=torch.uint8).view(torch.bits8),
    "expanded nan": lambda: torch.tensor(math.nan).expand(3),
    "scalar nan": lambda: torch.tensor(math.nan),
    "nested": lambda: torch.nested.nested_tensor(RAGGED),
    "nested parameter": lambda: nn.Parameter(torch.nested.nested_tensor(RAGGED), requires_grad=False),
    "jagged": lambda: torch.nested.nested_tensor(RAGGED, layout=torch.jagged),
    "mkldnn": lambda: torch.ones(3).to_mkldnn(),
    "two inner tensors": lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    "opaque": lambda: Opaque(torch.ones(3)),
    "freed": freed,
}


def small_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def weights_and_statistics(model):
    return [tensor.tolist() for part in model for tensor in part.state_dict().values()]


@pytest.mark.parametrize("api", ["watch", "Recorder"])
@pytest.mark.parametrize("kind", KINDS)
def test_as_a_buffer(path, api, kind):
    model, optimizer = small_model()
    model.register_buffer("unusual", KINDS[kind]())
    with skipping(api, training_step(model, optimizer), path, model, optimizer) as step:
        step(GOOD)
        before = weights_and_statistics(model)
        step(BAD)
    assert weights_and_statistics(model) == before


@pytest.mark.parametrize("kind", KINDS)
def test_as_an_argument_and_as_state(path, kind):
    model, optimizer = small_model()
    train, state = training_step(model, optimizer), [model, optimizer, KINDS[kind]()]
    with recorder.watch(lambda x, unused: train(x), path, state=state, on_bad="skip") as step:
        step(GOOD, KINDS[kind]())
        before = weights_and_statistics(model)
        step(BAD, KINDS[kind]())
    assert weights_and_statistics(model) == before


@pytest.mark.parametrize("kind", ["meta", "quantized", "nested", "jagged", "two inner tensors", "opaque", "freed"])
def test_state_that_cannot_be_saved_is_refused_in_words(path, kind):
    model, optimizer = small_model()
    watcher = recorder.watch(training_step(model, optimizer), path, state=[model, KINDS[kind]()], save_state=True)
    refusal = pytest.warns(recorder.RecorderWarning, match="could not be saved: .*not plain numbers")
    with refusal, pytest.raises(recorder.BadStep), watcher as step:
        step(BAD)
    assert not list(path.parent.glob("*.npz*"))


def test_every_part_of_a_subclass_is_rewound(path):
    model, optimizer = small_model()
    train, total = training_step(model, optimizer), TwoTensor(torch.zeros(()), torch.ones(()))

    def counting_step(x):
        total.add_(x.sum())
        train(x)

    with recorder.watch(counting_step, path, state=[model, optimizer, total], on_bad="skip") as step:
        step(GOOD)
        step(BAD)
    assert (total.a.item(), total.b.item()) == (6, 7)


def test_gradient_of_a_subclass_is_cleared_by_a_skip(path):
    weight = nn.Parameter(TwoTensor(torch.ones(3), torch.ones(3)))
    offset = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight, offset], 0.1)
    with recorder.Recorder(path, on_bad="skip"):
        weight.grad = TwoTensor(torch.ones(3), torch.ones(3))
        (offset * math.nan).backward()
        optimizer.step()
    assert (weight.a.tolist(), weight.grad.a.tolist(), weight.grad.b.tolist()) == ([1] * 3, [0] * 3, [0] * 3)
