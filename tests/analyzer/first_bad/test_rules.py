"""One small step for each rule. A step that has a `# culprit` line must be blamed there; any other must be clean."""

import inspect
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
PROGRAMS = []


def program(cause=None, phase="forward", steps=1, step=0):
    def register(build):
        PROGRAMS.append(pytest.param(build, cause, phase, steps, step, id=build.__name__))
        return build

    return register


def train(compute_loss, optimizer=None):
    def step():
        if optimizer:
            optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        if optimizer:
            optimizer.step()
        return loss

    return step


def labels_with_gaps(rows=6):
    labels = torch.rand(rows, 4)
    labels[0, 1] = labels[3, 2] = NAN
    return labels


@program("log-of-negative")
def missing_labels_dropped_by_index_beside_a_real_fault(model, x):
    y = labels_with_gaps()

    def loss():
        known = ~y.isnan()
        scaled = y * 2
        guess = model(x).log()  # culprit
        return (guess - scaled)[known].abs().mean()

    return train(loss)


@program("out-of-domain")
def missing_labels_dropped_by_where_beside_a_real_fault(model, x):
    y = labels_with_gaps()

    def loss():
        target = y + 1
        guess = model(x).sqrt()  # culprit
        return torch.where(y.isnan(), 0.0, (guess - target).abs()).sum()

    return train(loss)


@program("bad-input", "input")
def missing_labels_masked_too_late(model, x):
    y = labels_with_gaps()

    def loss():
        known = ~y.isnan()
        error = model(x) - y  # culprit
        return (error.square() * known).sum()

    return train(loss)


@program("bad-input", "input")
def missing_labels_reach_only_the_gradient(model, x):
    y = labels_with_gaps()

    def loss():
        error = model(x) - y  # culprit
        return error.square()[~y.isnan()].mean()

    return train(loss)


@program()
def missing_labels_selected_first(model, x):
    y = labels_with_gaps()
    return train(lambda: F.mse_loss(model(x)[~y.isnan()], y[~y.isnan()]))


@program("log-of-negative")
def harmless_column_of_a_concatenation(model, x):
    def loss():
        spare = torch.zeros(6, 1) / 0
        guess = model(x).log()  # culprit
        return torch.cat([spare, guess], 1)[:, 1:].sum()

    return train(loss)


@program("fully-masked-row")
def computed_mask_hides_a_whole_row(model, x):
    keep = torch.ones(6, 4)
    keep[2] = 0

    def loss():
        scores = model(x) + keep.log()
        weights = scores.softmax(-1)  # culprit
        return weights[:, 0].sum()

    return train(loss)


@program("fully-masked-row")
def outside_mask_hides_a_whole_row(model, x):
    mask = torch.zeros(6, 4)
    mask[2] = -INF

    def loss():
        scores = model(x) + mask
        weights = scores.log_softmax(-1)  # culprit
        return weights[:, 0].sum()

    return train(loss)


@program("fully-masked-row")
def large_mask_hides_a_whole_row(model, x):
    x, hidden = torch.randn(3000, 4), torch.zeros(3000, 4, dtype=torch.bool)
    hidden[:, 0] = hidden[77] = True

    def loss():
        scores = model(x).masked_fill(hidden, -INF) * 0.5
        weights = scores.softmax(-1)  # culprit
        return weights[:, 1].sum()

    return train(loss)


@program("overflow")
def overflow_hidden_among_a_large_mask(model, x):
    x, mask = torch.randn(3000, 4), torch.zeros(3000, 4).half()
    mask[:, 1:], mask[5, 0] = -INF, -65504

    def loss():
        scores = model(x).half() - 100
        masked = scores + mask  # culprit
        return masked.float().softmax(-1)[:, 0].sum()

    return train(loss)


@program("overflow")
def overflow_inside_a_product_with_a_mask(model, x):
    mask, keys = torch.full((1, 6, 6), -INF).triu(1).half(), torch.full((1, 4, 6), 300.0).half()

    def loss():
        queries = 300 * model(x).abs().half()[None]
        scores = torch.baddbmm(mask, queries, keys)  # culprit
        return scores.float().softmax(-1)[..., 0].sum()

    return train(loss)


@program("log-of-zero")
def log_zero_that_is_no_mask(model, x):
    def loss():
        probabilities = (model(x) * 1000).softmax(-1)
        logs = probabilities.log()  # culprit
        return -(probabilities * logs).sum()

    return train(loss)


@program("bad-input", "input")
def negative_inf_in_a_batch(model, x):
    x[1, 1] = -INF

    def loss():
        logits = model(x)  # culprit
        return F.cross_entropy(logits, torch.zeros(6, dtype=torch.long))

    return train(loss)


@program("bad-input", "input", steps=3, step=2)
def bad_row_of_a_table_is_read_late(model, x):
    table, rows = torch.randn(3, 6, 4), iter(range(3))
    table[2, 0, 0] = NAN

    def loss():
        batch = table[next(rows)]
        return model(batch).sum()  # culprit

    return train(loss)


@program("bad-input", "input", steps=3, step=2)
def buffer_refilled_through_numpy(model, x):
    array, calls = np.ones((6, 4), np.float32), iter(range(3))
    batch = torch.from_numpy(array)

    def loss():
        array[0, 0] = NAN if next(calls) == 2 else 2.0
        return model(batch).sum()  # culprit

    return train(loss)


@program("bad-input", "input", steps=2, step=1)
def parameter_written_through_numpy(model, x):
    array, calls = model.weight.detach().numpy(), iter([1.0, NAN])

    def loss():
        array[0, 0] = next(calls)
        return model(x).sum()  # culprit

    return train(loss, torch.optim.SGD(model.parameters(), 0.1))


@program("uninitialised")
def empty_buffer_half_filled(model, x):
    def loss():
        torch.set_deterministic_debug_mode("warn")  # fills fresh memory with nan
        rows = torch.empty(2, 4)
        torch.set_deterministic_debug_mode("default")
        rows[0] = model(x)[0]
        return rows.sum()  # culprit

    return train(loss)


@program()
def nan_placeholder_overwritten(model, x):
    def loss():
        rows = torch.full((2, 4), NAN)
        rows[0], rows[1] = model(x)[:2]
        return rows.sum()

    return train(loss)


@program("division-by-zero")
def placeholder_overwritten_by_a_fault(model, x):
    def loss():
        rows = torch.full((2, 4), INF)
        rows[0] = model(x)[0]
        rows[1] = model(x)[1] / 0  # culprit
        return rows.sum()

    return train(loss)


@program("inf-minus-inf")
def masked_scores_subtract_their_maximum(model, x):
    def loss():
        scores = model(x).masked_fill(torch.arange(6)[:, None] == 1, -INF)
        shifted = scores - scores.amax(-1, keepdim=True)  # culprit
        return shifted.exp().sum()

    return train(loss)


@program("intended-inf-in-loss")
def masked_distances_are_averaged(model, x):
    def loss():
        gaps = torch.cdist(model(x), x)
        gaps = gaps.masked_fill(torch.eye(6, dtype=torch.bool), INF)
        total = gaps.mean()  # culprit
        return total * 2

    return train(loss)


@program("empty-mean")
def every_target_is_ignored(model, x):
    return train(lambda: F.cross_entropy(model(x), torch.full((6,), -100)))  # culprit


@program("overflow")
def python_number_comes_back_as_a_tensor(model, x):
    def loss():
        peak = float((x * 200).exp().max())  # culprit
        weight = torch.tensor(peak)
        return (model(x) * weight).sum()

    return train(loss)


@program("fully-masked-row")
def logged_inf_is_not_the_mask(model, x):
    def loss():
        logged = torch.zeros(()).log().item()
        scores = model(x).masked_fill(torch.arange(6)[:, None] == 1, -INF)
        return scores.softmax(-1).square().sum() + (logged < 0)  # culprit

    return train(loss)


@program("zero-over-zero")
def step_returns_a_python_number(model, x):
    def step():
        loss = model(x * 0).sum() * 0 / 0  # culprit
        return loss.item()

    return step


@program()
def masked_logits_are_returned(model, x):
    mask = torch.tensor([0.0, 0, -INF, 0])

    def step():
        logits = model(x)
        logits.sum().backward()
        return logits.masked_fill(x > 0, -INF), logits + mask

    return step


@program(steps=2)
def gradients_are_mended_before_the_update(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        (model(x) * 0).sqrt().sum().backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)
        optimizer.step()

    return step


@program(steps=2)
def observer_starts_at_inf(model, x):
    model = nn.Sequential(model, torch.ao.quantization.MinMaxObserver())
    model.register_buffer("unused", torch.tensor([NAN, INF]))
    return train(lambda: model(x).sum())


@program("log-of-zero")
def running_average_is_poisoned(model, x):
    model.register_buffer("average", torch.zeros(()))

    def loss():
        out = model(x)
        level = out.detach().relu().log().mean()  # culprit
        model.average.mul_(0.9).add_(level, alpha=0.1)
        return out.sum()

    return train(loss)


@program("overflow", "optimizer")
def second_moment_overflows(model, x):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        (model(x).sum() * 1e25).backward()
        optimizer.step()  # culprit

    return step


@program("overflow", "optimizer")
def fused_update_overflows(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e30, fused=True)

    def step():
        (model(x).sum() * 1e25).backward()
        optimizer.step()  # culprit

    return step


def scaled(compute_loss, model, **scaler_options):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", **scaler_options)

    def step():
        optimizer.zero_grad()
        loss = compute_loss()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


@program("infinite-slope", "backward", steps=4)
def scaler_never_recovers(model, x):
    def loss():
        out = model(x)
        return (out - out.detach()).square().sqrt().sum()  # culprit

    return scaled(loss, model)


@program(steps=3)
def scaler_skips_one_bad_gradient(model, x):
    shifts = iter([1.0, 0.0, 1.0])
    return scaled(lambda: (model(x) * 0 + next(shifts)).sqrt().sum(), model, init_scale=4.0)


@program(steps=6)
def scaled_loss_itself_overflows(model, x):
    return scaled(lambda: model(x).sum() + 1e4, model, init_scale=2.0**126, backoff_factor=2.0**-40)


@program("infinite-slope", "backward")
def fault_under_non_reentrant_checkpoint(model, x):
    def block(h):
        h = h.square()
        return h.sqrt()  # culprit

    return train(lambda: checkpoint(block, model(x) * (x > 0), use_reentrant=False).sum())


@program("division-by-zero", "backward")
def fault_in_a_tensor_hook(model, x):
    def loss():
        out = model(x)
        out.register_hook(lambda gradient: gradient / 0)  # culprit
        return out.sum()

    return train(loss)


@program("overflow", "backward")
def gradients_overflow_as_they_accumulate(model, x):
    weight = nn.Parameter(torch.zeros(3).half())
    return train(lambda: (weight * 40000).sum() + (weight * 40000).sum())  # culprit


@program("where-trap", "backward")
def softplus_written_with_where(model, x):
    def loss():
        h = model(x) * 1000
        grown = h.exp()  # culprit
        return torch.where(h > 20, h, grown.log1p()).sum()

    return train(loss)


@program("out-of-domain")
def discarded_nan_still_reaches_the_gradient(model, x):
    def loss():
        h = model(x)
        root = h.sqrt()  # culprit
        return torch.where(h > 0, root, 0.0).sum()

    return train(loss)


@program("zero-over-zero")
def fault_under_inference_mode(model, x):
    def step():
        with torch.inference_mode():
            out = model(x).relu().reshape(4, 6).to(torch.float64)
            return (out / out).mean()  # culprit

    return step


@program("fully-masked-row")
def expected_overflow_is_a_mask(model, x):
    hidden = (torch.arange(6)[:, None] == 1).half()

    def loss():
        with recorder.expected():
            mask = hidden * -60000 * 2
        return (model(x) + mask).softmax(-1).square().sum()  # culprit

    return train(loss)


@program()
def expected_nan_is_kept_in_a_buffer(model, x):
    model.register_buffer("recall", torch.zeros(4))

    def loss():
        with recorder.expected():
            model.recall.div_(0)
        return model(x).sum()

    return train(loss)


@program("zero-over-zero")
def complex_division(model, x):
    def loss():
        spectrum = torch.fft.rfft(model(x) * 0)
        phase = spectrum / spectrum.abs()  # culprit
        return phase.real.sum()

    return train(loss)


@program(steps=2)
def sparse_gradients(model, x):
    table = nn.Embedding(10, 4, sparse=True)
    return train(lambda: table(torch.tensor([1, 2])).sum(), torch.optim.SparseAdam(list(table.parameters())))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("build", "cause", "phase", "steps", "step"), PROGRAMS)
def test_rule(build, cause, phase, steps, step, tmp_path):
    torch.manual_seed(0)
    recorder.record(build(nn.Linear(4, 4), torch.randn(6, 4)), tmp_path / "run.h5", steps=steps)

    finding = analyse(tmp_path / "run.h5")

    assert finding.gaps == ()
    if "# culprit" in inspect.getsource(build):
        op = finding.culprit.op
        assert "# culprit" in op.location.code
        assert (finding.culprit.cause, op.phase, op.step) == (cause, phase, step)
    else:
        assert finding.verdict == "clean"
