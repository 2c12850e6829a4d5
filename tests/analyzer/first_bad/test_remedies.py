"""The advice points at where the operand went wrong, in the user's names."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recorder
from tests.support.scripts import CASES, run_script
from tests.support.traces import analyse, shared_trace

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.without_pytest_frames]
SINGULAR = "the formula is singular here, so treat this case apart"
SAYS = {
    "scripts/hf_batch_has_no_labels": ["every label in this batch is ignored", "skip a batch"],
    "scripts/ppo_std_collapses": ["the parameter `log_std` has sunk from 0.0 to -4", " steps", "bound `log_std`"],
    "scripts/polynomial_rate_past_the_end": ["the learning rate is nan", "`lr` of `optimizer`"],
    "scripts/orpo_certain_answer": ["the forward `log1p(-1.0)`", "stable form", "expm1", "3 of 3 parameters"],
    "scripts/collapsed_std_is_no_where_trap": ["the parameter `log_std` has held -100.0 from the start"],
    "first_bad/shampoo_eigenvalue_clamped_to_zero": ["raise its lower bound"],
    "scripts/average_after_update": ["a Python number"],
    "scripts/carried_hidden_state": ["`F.normalize`"],
    "scripts/ddpm_samples_sqrt_of_log_variance": ["is a logarithm"],
    "scripts/embeddings_come_out_nan": ["its mask selects nothing"],
    "scripts/lbfgs_closure": ["the parameter `spread`"],
    "scripts/moe_sigmoid_gates_underflow": ["logsigmoid"],
    "scripts/rollout_no_legal_action": ["not inverted", "leave one position"],
    "first_bad/spectral_norm_of_zero_init": ["weight.original` is all zeros, and has been from the start"],
    "first_bad/decay_exp_before_causal_mask": ["masked later, by `aten.tril`", "mask before the `exp`"],
    "first_bad/slerp_between_equal_poses": [SINGULAR],
    "first_bad/second_order_solver_at_sigma_zero": [SINGULAR],
    "first_bad/snr_weight_at_terminal_step": [SINGULAR],
    "first_bad/log_of_saturated_sigmoid": ["has rounded to 1", "logsigmoid(-x)"],
    "first_bad/exp_overflow_log_variance": ["normalise that input", "stay in log space"],
    "first_bad/high_lr_overflows_loss": ["training has made `weight` this large"],
    "first_bad/acos_cosine_above_one": ["clamp the operand to just inside"],
    "first_bad/gumbel_temperature_annealed_to_zero": ["inside `gumbel_softmax`, so change what you pass"],
    "scripts/ctc_dev_utterance_too_short": ["has no alignment"],
    "first_bad/entropy_zero_times_inf": ["before multiplying"],
    "first_bad/centered_rmsprop_steady_gradient": ["inside the optimizer, so change what you pass"],
    "first_bad/hf_llama_fp16_mlp_overflow": ["so change what you pass to it: run it in bfloat16"],
}


def assert_says(culprit, phrases):
    said = " | ".join([culprit.explanation, *culprit.evidence, culprit.remedy])
    assert [phrase for phrase in phrases if phrase not in said] == [], said
    assert "add an epsilon" not in said


@pytest.mark.parametrize("name", SAYS)
def test_a_case_gets_its_owners_fix(name, tmp_path, tmp_path_factory):
    source = CASES / f"{name}.py"
    if name.startswith("scripts"):
        finding = run_script(source, tmp_path / "run.h5", keep_last=3)
    else:
        finding = analyse(shared_trace(source, tmp_path_factory))

    assert_says(finding.culprit, SAYS[name])
    assert (finding.culprit.cause == "where-trap") == ("decay" in name)


@pytest.mark.parametrize("name", ["scripts/ppo_std_collapses", "scripts/polynomial_rate_past_the_end"])
def test_a_watched_run_knows_the_past_of_its_parameters_and_settings(name, tmp_path):
    assert_says(run_script(CASES / f"{name}.py", tmp_path / "run.h5", watch=True).culprit, SAYS[name])


def culprit_of(step, tmp_path, steps=1):
    torch.manual_seed(0)
    recorder.record(step, tmp_path / "run.h5", steps=steps)
    return analyse(tmp_path / "run.h5").culprit


@pytest.mark.parametrize(
    ("hide", "is_trap"),
    [
        (lambda y: y.masked_fill(y.isinf(), 0), True),
        (lambda y: y.clamp(max=5), True),
        (lambda y: y[1:], True),
        (lambda y: 1 / (1 + y), False),
        (torch.tanh, False),
        (torch.sigmoid, False),
    ],
)
def test_a_where_trap_needs_a_mask_or_a_branch(hide, is_trap, tmp_path):
    x = torch.tensor([200.0, 1.0], requires_grad=True)
    culprit = culprit_of(lambda: hide(x.exp()).sum().backward(), tmp_path)

    assert (culprit.cause == "where-trap") == is_trap
    assert any("the forward `exp(200.0)` gave inf" in line for line in culprit.evidence) != is_trap


def test_a_weight_that_was_zeroed_later_is_not_said_to_have_started_so(tmp_path):
    layer, steps = nn.Linear(2, 2), iter(range(3))
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def step():
        if next(steps) == 2:
            nn.init.zeros_(layer.weight)
        (layer(torch.ones(2)).sum() / layer.weight.norm()).backward()
        optimizer.step()

    assert "the parameter `weight` is all zeros" in culprit_of(step, tmp_path, steps=3).evidence


def test_a_scale_that_grows_into_an_overflow_is_named(tmp_path):
    log_scale = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.Adam([log_scale], 25.0)

    def step():
        optimizer.zero_grad()
        (-log_scale.exp().log()).backward()
        optimizer.step()

    assert_says(culprit_of(step, tmp_path, steps=5), ["`log_scale` has grown from 0.0 to 100.0 over 4 steps"])


@pytest.mark.parametrize(("number", "says"), [(-1e-7, "clamp the operand"), (-3.0, "check the data")])
def test_a_clamp_is_advised_only_for_rounding(number, says, tmp_path):
    x = torch.tensor([number, 1.0])
    assert says in culprit_of(lambda: x.sqrt().sum(), tmp_path).remedy


@pytest.mark.parametrize(
    ("loss", "says"),
    [
        (lambda x: x.sin() / x, SINGULAR),
        (lambda x: (1 - x.cos()) / x**2, SINGULAR),
        (lambda x: (1 - (x + 20).tanh() ** 2).log(), "F.softplus(-2 * x)"),
        (lambda x: (x - 200).sigmoid().log(), "take `F.logsigmoid(x)` in place of this log"),
        (lambda x: (x - 0.5).relu().log(), "use `softplus`"),
        (lambda x: x[:, None] / x[:, None].pow(2).sum(1, keepdim=True).sqrt(), "`F.normalize`"),
        (lambda x: 1 / (x - 95).exp(), "bound the operand of `aten.exp`"),
        (lambda x: (1e5 / (x - 60).exp()) * 1e20, "bound the operand of `aten.exp`"),
    ],
)
def test_a_formula_gets_the_advice_for_its_kind(loss, says, tmp_path):
    x = torch.tensor([0.0, 1.0])
    assert_says(culprit_of(lambda: loss(x).sum(), tmp_path), [says])


def test_the_slope_of_acos_needs_a_clamp_inside_its_ends(tmp_path):
    x = torch.ones(2, requires_grad=True)
    assert_says(culprit_of(lambda: x.clamp(-1, 1).acos().sum().backward(), tmp_path), ["clamp(-1 + 1e-6, 1 - 1e-6)"])


def test_repeated_labels_leave_ctc_no_alignment(tmp_path):
    scores, target = torch.randn(5, 1, 3).log_softmax(-1), torch.tensor([[1, 1, 2, 2]])
    assert culprit_of(lambda: F.ctc_loss(scores, target, [5], [4]), tmp_path).cause == "no-alignment"


def test_a_skipped_batch_that_ruins_batch_norm_says_so(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recorder.Recorder(tmp_path / "run.h5", watch=True):
        for step in range(8):
            loss = model((torch.rand(4, 2) - float(step == 3)).log()).mean()
            if loss.isfinite():
                loss.backward()
                optimizer.step()
        with torch.no_grad():
            print(model.eval()(torch.ones(1, 2)).item())

    evidence = " | ".join(analyse(tmp_path / "run.h5").culprit.evidence)
    assert "the buffer `0.running_" in evidence and "not kept" not in evidence


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.LogSoftmax(-1))

    def forward(self, x):
        return self.body(x)


def log_probabilities(model):
    return model(torch.ones(3, 2)).sum(-1)


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("reference_runs_first", [False, True])
def test_a_fault_in_a_reference_model_has_that_models_name(reference_runs_first, watch, tmp_path):
    policy = Policy()
    reference = copy.deepcopy(policy)
    reference.body[0].weight.data.fill_(3e38)
    with recorder.Recorder(tmp_path / "run.h5", watch=watch):
        chosen = None if reference_runs_first else log_probabilities(policy)
        with torch.no_grad():
            baseline = log_probabilities(reference)
        chosen = log_probabilities(policy) if reference_runs_first else chosen
        F.logsigmoid(chosen - baseline).mean().backward()

    assert analyse(tmp_path / "run.h5").culprit.op.module == "reference.body.0"
