"""One op goes bad on finite operands, and gets the cause that its numbers establish, or none."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, special, tensor

import recorder
from analyzer.reading.run import Run
from tests.support.traces import analyse

HUGE = torch.full((2, 4, 4), 3e38)
SIGNS = tensor([1.0, -1.0, 1.0, -1.0])
ZERO_PIVOT = tensor([[1.0, 2.0], [0.0, 0.0]])
TINY_PIVOT = tensor([[1.0, 1.0], [0.0, 1e-30]])
RAMP = torch.arange(8.0).reshape(2, 4)


def gradient(function, at):
    at = at.clone().requires_grad_()
    return torch.autograd.grad(function(at).sum(), at)[0]


def trained_variance(batch):
    variance = torch.ones(4, dtype=batch.dtype)
    F.batch_norm(batch, torch.zeros_like(variance), variance, training=True)
    return variance


def solve(matrix, side=1.0, **options):
    return linalg.solve_triangular(matrix, torch.full((len(matrix), 1), side), upper=True, **options)


FAULTS = {
    "pooling": (lambda: F.avg_pool2d(HUGE, 2), "overflow", "float32"),
    "too large for float64 too": (lambda: special.i1(tensor(1e4)), "overflow", "float32"),
    "terms cancel": (lambda: torch.fft.rfft(HUGE[0, 0].repeat(1 << 18)).real, "overflow", "inf, and then nan"),
    "result in float64": (lambda: linalg.eigvalsh(HUGE), "overflow", "reaches 1.2e+39"),
    "step inside": (lambda: torch.sinc(HUGE), "overflow", "though the result would"),
    "tiny operand": (lambda: torch.digamma(tensor(1e-6).half()), "overflow", "close to 0"),
    "running variance": (lambda: trained_variance(RAMP.half() * 900), "overflow", "float16"),
    "attention": (lambda: F.scaled_dot_product_attention(*[HUGE[None] / 1e18] * 3), "overflow", "queries and keys"),
    "half kernel": (lambda: linalg.matrix_exp(torch.ones(3, 3).bfloat16()), "precision", "in float32"),
    "gamma pole": (lambda: torch.lgamma(tensor([1.5, -2.0])), "out-of-domain", "-2.0 is a pole of lgamma"),
    "beyond the poles": (lambda: torch.lgamma(tensor(2e4).half()), "overflow", "float16"),
    "multivariate pole": (lambda: torch.mvlgamma(tensor(0.5), 2), "out-of-domain", "(p - 1) / 2"),
    "quantile": (lambda: special.ndtri(tensor([0.5, 1.0])), "out-of-domain", "inside (0, 1)"),
    "zero pivot": (lambda: solve(ZERO_PIVOT), "singular-matrix", "0 on the diagonal"),
    "tiny pivot": (lambda: solve(TINY_PIVOT, 1e10), "singular-matrix", "almost singular"),
    "small but regular": (lambda: solve(torch.eye(2) * 1e-30, 1e10), "overflow", "reaches 1e+40"),
    "unread diagonal": (lambda: solve(HUGE[0].triu(1), 9.0, unitriangular=True), "overflow", "reaches"),
    "rank of qr": (lambda: gradient(lambda x: linalg.qr(x).Q, ZERO_PIVOT), "singular-matrix", "full rank"),
    "no epsilon": (lambda: F.layer_norm(torch.ones(4), [4], eps=0.0), "zero-over-zero", "the variance is 0"),
    "negative epsilon": (lambda: F.layer_norm(SIGNS, [4], eps=-2.0), "out-of-domain", "`eps` of -2.0"),
    "frozen variance": (lambda: F.batch_norm(RAMP, SIGNS, SIGNS + 1, eps=0.0), "division-by-zero", "running variance"),
    "no freedom": (lambda: SIGNS.var(correction=4), "too-few-elements", "4 elements"),
    "flat bin": (lambda: torch.histogram(SIGNS, torch.ones(2), density=True).hist, "division-by-zero", "width"),
    "weights cancel": (lambda: F.nll_loss(RAMP * 0, tensor([0, 1]), SIGNS), "division-by-zero", "weights"),
    "empty segment": (lambda: torch.segment_reduce(SIGNS, "max", lengths=tensor([4, 0])), "unknown", ""),
    "huge, and bad in float64": (lambda: special.zeta(HUGE, HUGE), "unknown", ""),
}


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize(("compute", "cause", "says"), FAULTS.values(), ids=FAULTS)
def test_cause(compute, cause, says, tmp_path):
    recorder.record(lambda: compute().sum(), tmp_path / "run.h5")
    culprit = analyse(tmp_path / "run.h5").culprit
    assert culprit.cause == cause
    assert says in f"{culprit.explanation}; {culprit.remedy}"


def test_a_hidden_operand_may_be_a_pole(tmp_path):
    with recorder.Recorder(tmp_path / "run.h5", keep_data=False):
        (torch.ones(1, requires_grad=True) * torch.lgamma(tensor(-2.0))).sum().backward()
    assert analyse(tmp_path / "run.h5").culprit.cause == "unknown"


def test_runs_in_float64_are_few_and_leave_no_trace(tmp_path):
    def program():
        torch.manual_seed(0)
        for _ in range(9):
            written = HUGE.clone().sinc_()
        drawn = torch.empty(4).log_normal_(200.0)
        torch.sinc(HUGE.repeat(1 << 14, 1, 1))
        return written, drawn, torch.rand(4)

    recorded = recorder.record(program, tmp_path / "run.h5")
    torch.testing.assert_close(recorded, program(), rtol=0, atol=0, equal_nan=True)
    with Run([tmp_path / "run.h5"]) as run:
        step = run.trace(0).step(0)
        assert [step.op(note.op).name for note in step.notes("float64")] == ["aten.sinc_.default"] * 4
