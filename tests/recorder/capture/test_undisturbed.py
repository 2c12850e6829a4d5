"""Recording changes no result, and no kind of tensor takes it down."""

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.benchmarks import workloads

pytestmark = pytest.mark.filterwarnings("error::recorder.RecorderWarning")


def lstm():
    torch.manual_seed(0)
    model, x = nn.LSTM(4, 8, 2, dropout=0.3), torch.randn(5, 3, 4)
    return workloads._training_step(model, torch.optim.Adam(model.parameters()), lambda: model(x)[0].square().mean())


def bfloat16_autocast():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(16, 2, 32), torch.randn(5, 3, 16)

    def loss():
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return model(x).float().square().mean()

    return workloads._training_step(model, torch.optim.AdamW(model.parameters(), foreach=True), loss)


def outcome(build, run):
    step, model, _ = build()
    loss = run(step)
    return [loss, *(p.grad for p in model.parameters()), *model.state_dict().values(), torch.get_rng_state()]


def assert_no_gaps(path):
    with Trace(path) as trace:
        assert trace.gaps == ()


@pytest.mark.parametrize("build", [workloads.mlp, workloads.gpt, workloads.resnet, lstm, bfloat16_autocast])
def test_loss_gradients_weights_and_generator_are_bitwise_equal(build, tmp_path):
    plain = outcome(build, lambda step: [step(), step()][-1])
    recorded = outcome(build, lambda step: recorder.record(step, tmp_path / "run.h5", steps=2))

    assert all(torch.equal(a, b) for a, b in zip(plain, recorded, strict=True))
    assert_no_gaps(tmp_path / "run.h5")


def fused_encoder_under_autocast():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        return layer(torch.randn(2, 3, 8))


def bilinear_under_autocast():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return nn.Bilinear(3, 3, 2)(torch.randn(4, 3), torch.randn(4, 3))


def zero_tensor_gradient():
    x = torch.randn(3, requires_grad=True)
    (x.sgn() * x).sum().backward()
    return x.grad


def freed_storage():
    x = torch.randn(100)
    x.untyped_storage().resize_(0)
    return x.view(10, 10).new_ones(2)


def storage_stays_resizable():
    x = torch.zeros(4)
    x / x
    x.untyped_storage().resize_(64)
    return x


def foreach_counts_versions():
    x = torch.ones(2)
    torch._foreach_mul_([x], 2.0)
    return torch.tensor(x._version)


def swapped_tensors():
    a, b = torch.ones(2).exp(), torch.zeros(2).exp()
    torch.utils.swap_tensors(a, b)
    return a + 1


def lazy_module():
    return nn.LazyLinear(2)(torch.ones(3))


PROGRAMS = {
    "complex pinv": lambda: torch.linalg.pinv(torch.randn(3, 4, dtype=torch.complex64)),
    "conjugate": lambda: (torch.randn(3, dtype=torch.complex64).conj().imag / 0).isinf(),
    "sparse": lambda: (torch.eye(3).to_sparse() / 0).to_dense().isinf(),
    "sparse csr": lambda: torch.eye(3).to_sparse_csr() @ torch.ones(3, 2),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).to_padded_tensor(0.0),
    "jagged": lambda: (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged) * 2).values(),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8).dequantize(),
    "meta": lambda: torch.tensor((torch.ones(3, device="meta") * 2).shape),
    "mkldnn": lambda: torch.ones(2, 2).to_mkldnn().relu().to_dense(),
    "fp8": lambda: torch.tensor([1e9, 1.0]).to(torch.float8_e5m2).float(),
    "uint16": lambda: torch.ones(3).to(torch.uint16).float(),
    "vmap of grad": lambda: torch.func.vmap(torch.func.grad(torch.sin))(torch.randn(3)),
    "functionalize": lambda: torch.func.functionalize(lambda x: x.add_(1).exp())(torch.randn(3)),
    "out argument": lambda: torch.div(torch.ones(3), 0, out=torch.empty(0)),
    **{
        program.__name__: program
        for program in (
            fused_encoder_under_autocast,
            bilinear_under_autocast,
            zero_tensor_gradient,
            freed_storage,
            storage_stays_resizable,
            foreach_counts_versions,
            swapped_tensors,
            lazy_module,
        )
    },
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_unusual_tensors_and_kernels(program, tmp_path):
    torch.manual_seed(0)
    plain = program()
    torch.manual_seed(0)
    recorded = recorder.record(program, tmp_path / "run.h5")

    torch.testing.assert_close(recorded, plain, rtol=0, atol=0, equal_nan=True)
    assert_no_gaps(tmp_path / "run.h5")
