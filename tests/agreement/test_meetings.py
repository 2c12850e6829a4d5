"""How a program meets a nan. One that has a `# culprit` line must be blamed there; any other must be clean."""

import contextlib
import copy
import inspect
import io
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recorder
from tests.support.scripts import run_recorded

PROGRAMS = []
pytestmark = pytest.mark.filterwarnings("error::recorder.RecorderWarning")


def harm(role, says, cause=None):
    return lambda program: PROGRAMS.append(pytest.param(program, role, says, cause, id=program.__name__))


def clean(noticed=None, cause=None):
    return harm(None, noticed, cause)


def train(model, x, steps=2, loss_of=lambda out: out.square().mean()):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.step()


def output_met_by(meet, says):
    @torch.no_grad()
    def program(model, x):
        out = model(x).log()  # culprit
        meet(out)

    PROGRAMS.append(pytest.param(program, "output", says, "log-of-negative", id=says))


output_met_by(lambda out: out.numpy(), "read by `.numpy()` at test_meetings.py")
output_met_by(lambda out: np.asarray(out.cpu()), "read by `.numpy()`")
output_met_by(lambda out: out.tolist(), "read by `.tolist()`")
output_met_by(lambda out: float(out.sum()), "read by `.item()`")
output_met_by(print, "printed at test_meetings.py")
output_met_by(lambda out: f"{out.sum():.2f}", "printed")
output_met_by(lambda out: torch.save({"out": out}, io.BytesIO()), "saved at")
output_met_by(lambda out: out.argmax(1), "`argmax` chose from it")
output_met_by(lambda out: out.topk(2), "`topk` chose from it")
output_met_by(lambda out: out.to(torch.uint8), "cast to integers")
output_met_by(lambda out: out > 0.5, "compared by `gt`")
output_met_by(lambda out: bool(out.isnan().any()), "tested at")


@harm("exception", "`multinomial` raised on it at test_meetings.py")
def sampling_raises(model, x):
    logits = model(x).sqrt()  # culprit
    torch.multinomial(logits.softmax(-1), 1)


@harm("exception", "cholesky` raised on it")
def cholesky_raises_and_is_caught(model, x):
    root = x.sqrt()  # culprit
    with contextlib.suppress(torch.linalg.LinAlgError):
        torch.linalg.cholesky(root.T @ root)


@harm("exception", "`LinAlgError` was raised over it")
def numpy_raises_on_a_later_line(model, x):
    table = x.log()  # culprit
    array = table.numpy()
    np.linalg.svd(array)


@harm("exception", "`ValueError` was raised over it at test_meetings.py")
def compiled_numpy_code_raises(model, x):
    weights = x[:, 0].log()  # culprit
    np.random.default_rng(0).choice(6, p=weights.numpy())


@harm("exception", "`AssertionError` was raised over it")
def own_check_through_a_helper(model, x):
    def is_sound(tensor):
        return tensor.isfinite().all().item()

    features = x.log()  # culprit
    sound = is_sound(features)
    if not sound:
        raise AssertionError


@harm("exception", "later caught")
def own_check_is_caught(model, x):
    def check(batch):
        if batch.isnan().any():
            raise LookupError

    features = x.log()  # culprit
    with contextlib.suppress(LookupError):
        check(features)
    train(model, x)


@harm("exception", "the program exited over it")
def exit_with_status_zero(model, x):
    accuracy = x[:0].mean()  # culprit
    figure = accuracy.item()
    if math.isnan(figure):
        sys.exit(0)


@harm("loss", "read by `.item()`", "empty-mean")
def first_batch_is_skipped(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for rows in (0, 3, 3):
        loss = model(x)[:rows].mean()  # culprit
        if math.isnan(loss.item()):
            continue
        loss.backward()
        optimizer.step()


@harm("loss", "printed", "empty-mean")
def hand_written_validation_loss(model, x):
    def loss_of(out):
        return out.square().mean()  # culprit

    train(model, x, loss_of=loss_of)
    with torch.no_grad():
        print(loss_of(model(x[:0])))


@harm("loss", "read by", "intended-inf-in-loss")
def validation_label_is_a_masked_class(model, x):
    with torch.no_grad():
        logits = model(x).masked_fill(torch.arange(4) == 2, -math.inf)
        F.cross_entropy(logits, torch.full((6,), 2)).item()  # culprit


@harm("gradient", None)
def batch_is_dropped_for_its_gradient(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for shift in (0.0, 1.0):
        optimizer.zero_grad()
        (model(x) * 0 + shift).sqrt().sum().backward()  # culprit
        if model.weight.grad.isfinite().all():
            optimizer.step()


@harm("output", "read by", "log-of-negative")
def fault_beside_a_placeholder(model, x):
    with torch.no_grad():
        padding = torch.full((1, 4), math.nan)
        out = model(x).log()  # culprit
        torch.cat([padding, out]).numpy()


@harm("output", "read by", "too-few-elements")
def statistic_is_applied_to_a_models_values(model, x):
    with torch.no_grad(), pytest.warns(UserWarning, match="degrees of freedom"):
        spread = x[:1].std(0)  # culprit
        (model(x) / spread).numpy()


@harm("output", "read by", "bad-input")
def missing_value_goes_through_the_model(model, x):
    np.asarray(x)[0, 0] = math.nan
    with torch.no_grad():
        model(x).numpy()  # culprit


@harm("loss", None, "log-of-negative")
def nan_is_copied_as_bytes(model, x):
    features = x.log()  # culprit
    packed = torch.cat([x.view(torch.uint8), features.view(torch.uint8)]).clone()
    train(model, packed.view(torch.float32))


@harm("loss", None, "log-of-negative")
def nan_is_deep_copied(model, x):
    features = x.log()  # culprit
    train(model, copy.deepcopy(features))


@harm("loss", None, "out-of-domain")
def nan_is_written_into_part_of_a_sparse_matrix(model, x):
    adjacency = torch.eye(6).to_sparse()
    roots = torch.tensor([1.0, -1.0]).sqrt()  # culprit
    adjacency.values()[4:].div_(roots)
    train(model, x, loss_of=lambda out: torch.sparse.mm(adjacency, out).sum())


def checkpoint_with_nan(model):
    weights, file = {name: tensor.clone() for name, tensor in model.state_dict().items()}, io.BytesIO()
    np.asarray(weights["bias"])[1] = math.nan
    torch.save(weights, file)
    return io.BytesIO(file.getvalue())


@harm("loss", None, "broken-parameter")
def loaded_weight_is_broken(model, x):
    weights = torch.load(checkpoint_with_nan(model))
    model.load_state_dict(weights)  # culprit
    train(model, x)


@harm("loss", None, "zero-over-zero")
def words_in_the_source_change_nothing(model, x):
    maybe_nan = (x.sum() * 0 / 0).item()  # culprit
    train(model, x, loss_of=lambda out: (out * maybe_nan).sum())  # nan here? or "inf"?


@harm("loss", None, "literal")
def constant_is_not_taken_for_an_earlier_number(model, x):
    x[:0].mean().item()
    train(model, x, loss_of=lambda out: (out * float("nan")).sum())  # culprit


@clean("read by `.item()`", "empty-mean")
def metric_with_a_graph_is_logged_before_and_after_backward(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        out = model(x)
        out[out > 100].mean().item()
        out.square().mean().backward()
        optimizer.step()
        out[out < -100].mean().item()


@clean("printed", "zero-over-zero")
def confusion_matrix_with_an_absent_class(model, x):
    counts = F.one_hot(model(x).argmax(1), 5).T.float() @ F.one_hot(torch.zeros(6).long(), 5).float()
    print(counts / counts.sum(1, keepdim=True))


@clean("read by `.tolist()`", "zero-over-zero")
def mean_error_of_each_class(model, x):
    with torch.no_grad():
        labels = torch.tensor([0, 0, 1, 1, 1, 0])
        totals = torch.zeros(3).index_add(0, labels, model(x).abs().sum(1))
        (totals / torch.bincount(labels, minlength=3)).tolist()


@clean("read by `.item()`", "overflow")
def perplexity_overflows(model, x):
    with torch.no_grad():
        (model(x).square().mean() + 200).exp().item()


@clean("read by `.numpy()`", "outside")
def errors_keep_their_missing_labels(model, x):
    labels = torch.from_numpy(np.where(np.eye(6, 4), np.nan, 1))
    with torch.no_grad():
        np.nanmean((model(x) - labels).abs().numpy())


@clean("read by `.item()`", "empty-mean")
def unrelated_error_follows_a_nan_metric(model, x):
    figures = {"rare": x[:0].mean().item()}
    if len(figures) == 1:
        raise ValueError("the metric is nan")


@clean()
def shape_error_beside_a_missing_label(model, x):
    np.asarray(x)[0, 0] = math.nan
    x + torch.ones(5)


@clean()
def nan_is_tested_and_then_replaced(model, x):
    with torch.no_grad():
        out = model(x).log()
        if out.isnan().any():
            out = out.nan_to_num()
        out.numpy()


@clean()
def two_finite_masks_are_kept_and_chosen_among(model, x):
    lowest = torch.full((6, 4), torch.finfo(torch.float32).min).triu(1)
    model.register_buffer("mask", lowest + lowest)
    with torch.no_grad():
        (model(x) + model.mask).argmax(1)


@clean("read by `.numpy()`", "expected")
def expected_output(model, x):
    with torch.no_grad(), recorder.expected():
        out = model(x).log()
    out.numpy()


@pytest.mark.parametrize("options", [{}, {"keep_last": 0}, {"watch": True}], ids=str)
@pytest.mark.parametrize(("program", "role", "says", "cause"), PROGRAMS)
def test_meeting(program, role, says, cause, options, tmp_path, capsys):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(6, 4)

    finding = run_recorded(lambda: program(model, x), tmp_path / "run.h5", **options)

    said = capsys.readouterr().err
    assert ("went bad" in said) == ("# culprit" in inspect.getsource(program))
    if role:
        assert (finding.harm.role, finding.gaps) == (role, ())
        assert "# culprit" in finding.culprit.op.location.code
        assert finding.culprit.cause == (cause or finding.culprit.cause)
        assert says is None or (says in finding.harm.met.text and says in " ".join(finding.culprit.evidence))
    elif says:
        assert finding.verdict == "clean"
        assert {(each.cause, says in each.met.text) for each in finding.noticed} == {(cause, True)}
        assert not {each.op.id for each in finding.noticed} & {each.op.id for each in finding.harmless}
    elif not options:
        assert (finding.verdict, finding.noticed) == ("clean", ())
        assert finding.harmless


@pytest.mark.parametrize("on_bad", ["raise", "skip", pytest.fail])
def test_on_bad_does_not_act_on_what_is_met_outside_training(on_bad, tmp_path, capsys):
    model, x = nn.Linear(4, 4), torch.randn(6, 4)
    with recorder.Recorder(tmp_path / "run.h5", on_bad=on_bad):
        train(model, x)
        with torch.no_grad():
            (model(x) - 100).log().argmax()
        before = model.weight.clone()
        train(model, x, steps=1)
    assert not torch.equal(before, model.weight)
    assert "step 2 went bad: nan reached a decision: `argmax` chose from it" in capsys.readouterr().err


def test_tensors_have_their_own_methods_back(tmp_path):
    before = dict(vars(torch.Tensor))
    recorder.record(lambda: torch.ones(2).tolist(), tmp_path / "run.h5")
    with recorder.watch(lambda: torch.ones(2).tolist(), tmp_path / "run.h5", state=[nn.Linear(1, 1)]) as step:
        step()
    assert dict(vars(torch.Tensor)) == before
