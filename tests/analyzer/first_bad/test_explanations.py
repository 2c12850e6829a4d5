"""Small losses whose answer must be right in its words too. The line to blame is marked `# culprit`."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import recorder
from tests.support.traces import analyse

INF, NAN = math.inf, math.nan
LOWEST = torch.finfo(torch.float32).min
FAULTS = []


def fault(cause, says="", phase="forward"):
    def register(loss):
        FAULTS.append(pytest.param(loss, cause, says, phase, id=loss.__name__))
        return loss

    return register


@pytest.fixture
def find(tmp_path):
    def run(step, steps=1):
        recorder.record(step, tmp_path / "run.h5", steps=steps)
        finding = analyse(tmp_path / "run.h5")
        assert finding.gaps == ()
        return finding

    torch.manual_seed(0)
    return run


def masked(scores):
    return scores.masked_fill(torch.arange(scores.shape[-1]) == 2, -INF)


@fault("log-of-negative", "Python or NumPy")
def copied_through_numpy(h):
    weights = h.detach().log()  # culprit
    return h * torch.from_numpy(weights.numpy().copy())


@fault("log-of-negative", "Python or NumPy")
def reworked_in_numpy(h):
    rewards = h.detach().log()  # culprit
    return h * torch.as_tensor(np.cumsum(rewards.numpy(), 0))


@fault("empty-mean")
def list_of_items(h):
    numbers = [h.mean().item(), h[h > 99].mean().item()]  # culprit
    return h[:, :2] * torch.tensor(numbers)


@fault("overflow")
def number_from_tolist(h):
    scale = (h.detach() * 999).exp().sum()  # culprit
    return h * scale.tolist()


@fault("bad-input", "Python or NumPy data", "input")
def batch_built_after_an_unrelated_metric(h):
    h[h > 99].mean().item()
    batch = np.array([1, 2, NAN, 4], np.float32)
    return h * torch.from_numpy(batch)  # culprit


def discards_an_overflow(h):
    grown = (h * 999).exp()  # culprit
    return torch.where(h > 0, h, grown)


@fault("where-trap", "mask before the `exp`", "backward")
def trap_under_checkpoint(h):
    return checkpoint(discards_an_overflow, h, use_reentrant=False)


@fault("where-trap", "mask before the `exp`", "backward")
def trap_under_reentrant_checkpoint(h):
    return checkpoint(discards_an_overflow, h, use_reentrant=True)


@fault("where-trap", "apply an inf mask after", "backward")
def temperature_after_the_mask(h):
    return (masked(h) / torch.ones((), requires_grad=True)).softmax(-1).square()  # culprit


@fault("fully-masked-row", "masking a nan afterwards")
def masked_row_zeroed_too_late(h):
    weights = (h + masked(torch.zeros(6))[:, None]).softmax(-1)  # culprit
    return weights.nan_to_num()


@pytest.mark.parametrize("rows", [4, 2000])
def test_a_masked_label_is_not_blamed_on_an_overflow_in_another_class(find, rows):
    def step():
        scores = masked(torch.randn(rows, 4) + torch.tensor([LOWEST, 0, 0, 0]) * 2)
        return F.cross_entropy(scores, torch.full((rows,), 2))

    assert find(step).culprit.op.operator.family == "nll_loss_forward"


@fault("intended-inf-in-loss")
def min_over_a_masked_row_is_no_sum(h):
    nearest = h.masked_fill(torch.arange(6)[:, None] == 1, INF).min(1).values
    return nearest.mean()  # culprit


@fault("inf-in-product")
def pooled_padding_enters_a_layer(h):
    pooled = h.masked_fill(torch.arange(4) < 2, -INF)[None].amax(0)
    return pooled @ torch.tensor([[1.0], [-1], [1], [1]])  # culprit


@fault("inf-minus-inf")
def distance_between_masked_logits(h):
    return F.mse_loss(masked(h), masked(h.detach()))  # culprit


@fault("log-of-zero", "underflowed")
def underflow_is_no_mask(h):
    scores = (h * 9999).softmax(-1).log()  # culprit
    return F.cross_entropy(scores, h.argmin(1))


OUTSIDE_MASK = masked(torch.zeros(4))


@fault("zero-times-inf")
def mask_of_a_hand_written_softmax(h):
    scores = h + OUTSIDE_MASK
    return scores.exp() * scores  # culprit


@fault("overflow", "join the masks")
def lowest_added_twice(h):
    mask = torch.full((4,), LOWEST)
    return (h + (mask + mask)).softmax(-1)  # culprit


@fault("overflow", "divisor is almost 0")
def tiny_divisor(h):
    return h / torch.full((4,), 1e-44)  # culprit


@fault("inf-minus-inf", "-inf + -0.5 * -inf")
def alpha_is_shown(h):
    return masked(h).add(masked(h), alpha=-0.5)  # culprit


@fault("log-of-negative", "log_target=True")
def kl_div_of_log_targets(h):
    return F.kl_div(h, h.detach().log_softmax(-1), reduction="sum")  # culprit


@fault("log-of-negative", "determinant")
def negative_determinant(h):
    return h + torch.logdet(-torch.eye(3))  # culprit


@fault("singular-matrix")
def zero_determinant(h):
    return h + torch.logdet(torch.ones(3, 3))  # culprit


@fault("singular-matrix")
def unchecked_inverse(h):
    return h @ torch.linalg.inv_ex(torch.ones(4, 4)).inverse  # culprit


@fault("out-of-domain", "running variance")
def negative_running_variance(h):
    return F.batch_norm(h, torch.zeros(4), -torch.ones(4))  # culprit


@fault("overflow", "square of its input")
def layer_norm_of_huge_values(h):
    return F.layer_norm(h * 1e25, (4,))  # culprit


@fault("zero-over-zero", "weight norm")
def weight_norm_of_zeros(h):
    return h @ torch._weight_norm(torch.zeros(4, 4), torch.ones(4, 1))  # culprit


@fault("zero-over-zero", "`eps`", "optimizer")
def fused_adam_without_epsilon(h):
    weight = nn.Parameter(torch.ones(4))
    weight.grad = torch.zeros(4)
    torch.optim.Adam([weight], eps=0, fused=True).step()  # culprit
    return h


@pytest.mark.parametrize(("loss", "cause", "says", "phase"), FAULTS)
def test_fault(find, loss, cause, says, phase):
    model, x = nn.Linear(4, 4), torch.randn(6, 4)

    culprit = find(lambda: loss(model(x)).sum().backward()).culprit

    assert "# culprit" in culprit.op.location.code
    assert (culprit.cause, culprit.op.phase) == (cause, phase)
    assert says in " ".join([culprit.explanation, culprit.remedy, *culprit.evidence])


@pytest.fixture
def gpu_norms():
    """The CPU has no kernel for these ops, so they get its nearest ones."""

    def batch_norm(*arguments):
        return *torch.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)

    def rms_norm(x, shape, weight, eps):
        scale = x.square().mean(-1, keepdim=True)
        return x * scale.sqrt() / scale, scale.rsqrt()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_batch_norm", batch_norm, "CPU")
        if hasattr(torch.ops.aten, "_fused_rms_norm"):
            library.impl("_fused_rms_norm", rms_norm, "CPU")
        yield


@pytest.mark.parametrize(
    ("name", "arguments", "says"),
    [
        ("cudnn_batch_norm", (torch.ones(4), None, torch.zeros(4), -torch.ones(4), False, 0.1, 1e-5), "variance of -1"),
        ("cudnn_batch_norm", (torch.ones(4), None, torch.zeros(4), torch.ones(4), True, 0.1, 1e-5), "square of its"),
        ("_fused_rms_norm", ([4], None, None), "square of its"),
    ],
)
def test_the_norms_of_a_gpu_have_causes(find, gpu_norms, name, arguments, says):
    if not hasattr(torch.ops.aten, name):
        pytest.skip("this torch has no such op")
    x = torch.tensor([[3e38], [3e38], [-3e38]]).repeat(1, 4)

    culprit = find(lambda: getattr(torch.ops.aten, name)(x, *arguments)[0].sum()).culprit

    assert (name in culprit.op.name, says in culprit.explanation) == (True, True), culprit


def test_the_mask_behind_a_culprit_is_not_called_harmless(find):
    finding = find(lambda: (masked(torch.randn(4)) * 0).sum())

    assert (finding.culprit.cause, finding.harmless) == ("zero-times-inf", ())


def test_an_assigned_inf_is_a_literal(find):
    def step():
        scores = torch.randn(2, 4)
        scores[:, 0] = -INF
        return scores.softmax(-1).sum()

    assert [source.cause for source in find(step).harmless] == ["literal"]


def test_a_missing_label_is_first_read_in_forward(find):
    weight, labels = nn.Parameter(torch.ones(2)), torch.tensor([0, NAN])

    finding = find(lambda: F.mse_loss(weight, labels, reduction="none")[0].backward())

    assert finding.culprit.op.operator.family == "mse_loss"


def test_a_log_mask_may_be_stored_for_the_next_step(find):
    model = nn.Linear(4, 3)
    model.register_buffer("prior", torch.zeros(3))

    def step():
        (model(torch.randn(4)) + model.prior).softmax(-1)[0].backward()
        model.prior.copy_(torch.tensor([1.0, 1, 0]).log())

    assert find(step, steps=2).verdict == "clean"


@pytest.mark.parametrize(("freeze", "verdict"), [(True, "clean"), (False, "bad")])
def test_an_unused_nan_row(find, freeze, verdict):
    table = nn.Embedding.from_pretrained(torch.tensor([[1.0], [NAN]]), freeze=freeze)
    model = nn.Sequential(table, nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.tensor(0)).sum().backward()
        optimizer.step()

    assert find(step).verdict == verdict


@pytest.mark.parametrize(("afterwards", "verdict"), [("nan_to_num_", "clean"), ("zero_", "bad")])
def test_a_gradient_scrubbed_without_an_optimizer(find, afterwards, verdict):
    weight = nn.Parameter(torch.zeros(2))

    def step():
        weight.sqrt().sum().backward()
        getattr(weight.grad, afterwards)()

    assert find(step).verdict == verdict


def test_the_returned_norm_of_a_skipped_step_is_no_harm(find):
    model, x = nn.Linear(4, 2), torch.randn(8, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=2.0**19)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss, norm

    finding = find(step, steps=6)

    assert finding.verdict == "clean"
    assert "skipped" in finding.remarks[0]


def test_a_summed_loss_over_no_labels_is_an_empty_mean(tmp_path):
    logits, labels = torch.zeros(3, 2, requires_grad=True), torch.full((3,), -100)

    def step():
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()

    recorder.record(step, tmp_path / "run.h5")
    culprit = analyse(tmp_path / "run.h5").culprit
    assert (culprit.cause, "epsilon" in culprit.remedy) == ("empty-mean", False)


def test_an_inf_that_ends_in_an_exp_is_no_where_trap(tmp_path):
    variance = torch.zeros(2, requires_grad=True)
    recorder.record(lambda: (-torch.ones(2) / variance).exp().sum().backward(), tmp_path / "run.h5")
    assert analyse(tmp_path / "run.h5").culprit.cause == "division-by-zero"
