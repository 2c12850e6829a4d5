import math

import numpy as np
import pytest
import torch
from torch import nn

import recorder
from analyzer.render.plots import columns_of
from analyzer.words import share
from tests.support.commands import answer, run


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "run.h5"


def stack():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1))


def test_points_are_the_loss_the_unclipped_norm_and_the_largest_activation(path):
    model, expected = stack(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with recorder.Recorder(path):
        for _ in range(3):
            optimizer.zero_grad()
            hidden = model[0](torch.rand(8, 4) * 100)
            loss = model[2](model[1](hidden)).tanh().mean()
            loss.backward()
            expected.append((loss, nn.utils.clip_grad_norm_(model.parameters(), 1e-3), hidden))
            optimizer.step()
    found = answer("timeline", path)
    for index, (point, (loss, norm, hidden)) in enumerate(zip(found["points"], expected, strict=True)):
        assert point["loss"] == loss.item()
        assert point["gradient_norm"] == pytest.approx(norm.item(), 1e-4)
        assert found["activations"]["0"][index] == hidden.abs().max().item()
    assert found["growth"] == []


def test_the_loss_scale_and_gradient_penalties_are_left_out(path):
    model, x = stack(), torch.randn(8, 4, requires_grad=True)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", growth_interval=1)
    with recorder.Recorder(path):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        loss = slope.square().sum()
        scaler.scale(loss).backward(inputs=list(model.parameters()))
        scaler.step(optimizer)
        scaler.update()
    (point,) = answer("timeline", path)["points"]
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    assert (point["loss"], point["gradient_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-4)


def test_the_module_that_grew_first_is_not_the_one_that_grew_most(path):
    model, x = stack(), torch.randn(8, 4)
    with recorder.Recorder(path) as rec:
        for number in range(12):
            model[1].weight.data *= 4 if number >= 6 else 1
            model[2].weight.data *= 50 if number >= 9 else 1
            with rec.step():
                model(x)
    growth = [(found["name"], found["step"]) for found in answer("timeline", path)["growth"]]
    assert next(found for found in growth if found[0] in "012") == ("1", 6)
    assert "0" not in dict(growth)


def test_float16_headroom_overflow_and_underflow(path):
    x = torch.full((4,), 300.0)

    def step():
        (x.half() * 200).sum(dtype=torch.float32)
        large = x * x
        small = 1 / large / large
        return small.sum().log()

    recorder.record(step, path)
    found = answer("timeline", path)
    closest = found["headroom"][0]
    assert (closest["dtype"], closest["magnitude"], closest["share_of_limit"]) == ("float16", 60000, 60000 / 65504)
    assert [each["magnitude"] for each in found["float16_overflow"]] == [240000, 90000]
    assert found["float16_underflow"][0]["location"]["code"] == "small = 1 / large / large"
    assert "91.6%" in run("timeline", path).stdout


@pytest.mark.parametrize("fill", [-1e9, -1e4, torch.finfo(torch.float32).min, -math.inf])
def test_a_mask_is_no_activation(path, fill):
    scores, hidden = torch.randn(4, 4), torch.ones(4, 4).triu(1).bool()
    recorder.record(lambda: (scores + torch.zeros(4, 4).masked_fill(hidden, fill)).softmax(-1), path)
    found = answer("timeline", path)
    assert found["points"][0]["activation"] < 10
    assert found["float16_overflow"] == []


def test_a_nan_loss_shows_in_the_plot(path):
    losses = iter([4.0, 3.0, math.nan, 1.0])
    recorder.record(lambda: next(losses) * torch.ones(()), path, steps=4)
    assert [point["loss"] for point in answer("timeline", path)["points"]] == [4, 3, "nan", 1]
    assert "! is inf or nan, first in step 2" in run("timeline", path).stdout


def test_a_spike_survives_being_squeezed_into_a_column():
    numbers = [1.0] * 1000
    numbers[500], numbers[700] = 9.0, math.nan
    columns = columns_of(range(1000), numbers, 10)
    assert columns[:7] == [1, 1, 1, 1, 1, 9, 1]
    assert math.isnan(columns[7])


def test_the_history_of_unrecorded_steps(path):
    weight = nn.Parameter(torch.ones(4))
    with recorder.Recorder(path, first_step=50) as rec:
        for steps, losses, norms in (
            ([0, 10, 20], [3.0, None, 2.0], [[3, 4], [3, np.nan], [3, 4]]),
            ([30, 40, 50], [2.0, "inf", 7.0], [[3, 40], [3, 400], [0, 0]]),
        ):
            facts = {"steps": steps, "loss": losses, "parameters": ["a", "b"]}
            rec._session.sink.write_note("history", facts, np.array(norms, "<f4").tobytes())
        weight.sum().backward()
    found = answer("timeline", path)
    points = [(point["step"], point["recorded"], point["loss"]) for point in found["points"]]
    assert points == [
        (0, False, 3),
        (10, False, None),
        (20, False, 2),
        (30, False, 2),
        (40, False, "inf"),
        (50, True, 4),
    ]
    assert [point["gradient_norm"] for point in found["points"]][:2] == [5, 3]
    assert "first to grow: the gradient of `b`, from step 30" in run("timeline", path).stdout


def test_nor_is_what_a_normalisation_saves(path):
    norm, x = nn.LayerNorm(4), torch.randn(2, 4) / 100
    output = recorder.record(lambda: norm(x), path)
    assert answer("timeline", path)["points"][0]["activation"] == output.abs().max().item()


def test_a_watched_run_shows_the_steps_before_the_bad_one(path):
    model, seen = stack(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        seen.append((loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()))
        optimizer.step()
        return loss

    with recorder.watch(train, path, state=[model, optimizer], on_bad="skip") as step:
        for number in range(6):
            step(torch.randn(8, 4) * (math.nan if number == 5 else 1))
    points = answer("timeline", path)["points"]
    assert [(point["step"], point["recorded"]) for point in points] == [(number, number == 5) for number in range(6)]
    np.testing.assert_allclose([(point["loss"], point["gradient_norm"]) for point in points[:5]], seen[:5], rtol=1e-4)
    assert points[5]["loss"] == "nan"
    parameters = answer("grads", path, status=1)["parameters"]
    assert [parameter["status"] for parameter in parameters if parameter["trainable"]] == ["non-finite"] * 6


@pytest.fixture(scope="module")
def overflowing_gpt2(tmp_path_factory):
    """Under float16 autocast, one weight is multiplied by 5 in each step from step 4."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_embd": 32, "n_head": 2, "vocab_size": 64, "n_positions": 16}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with recorder.Recorder(trace := tmp_path_factory.mktemp("gpt2") / "run.h5"):
        for step in range(14):
            model.transformer.h[1].mlp.c_fc.weight.data.mul_(5 if step >= 4 else 1)
            tokens = torch.randint(64, (4, 16))
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
    return answer("timeline", trace)


def test_the_module_whose_weight_is_blown_up_is_first_to_grow(overflowing_gpt2):
    growth = [(each["quantity"], each["name"], each["step"]) for each in overflowing_gpt2["growth"]]

    assert growth[0] == ("activation", "transformer.h.1.mlp.c_fc", 4)
    assert [each for each in growth if each[0] == "weight"] == [("weight", "transformer.h.1.mlp.c_fc.weight", 4)]
    assert all(name.startswith("transformer.") for _, name, _ in growth)  # the line that writes the weight is none


def test_activations_do_not_seem_to_recover_after_an_overflow(overflowing_gpt2):
    peaks = [point["activation"] for point in overflowing_gpt2["points"]]

    assert peaks[6] > 1e4 and peaks[7] == "inf" and set(peaks[8:]) == {"nan"}
    assert overflowing_gpt2["activations"]["transformer.h.1.mlp.act"][7] == "inf"


def test_a_placeholder_nan_in_a_healthy_step_is_no_overflow(path):
    model = stack()
    recorder.record(lambda: (model(torch.ones(2, 4)) - torch.tensor([[1.0], [math.nan]])).nansum(), path, steps=2)

    assert all(0 < point["activation"] < 10 for point in answer("timeline", path)["points"])


@pytest.mark.parametrize(("fraction", "shown"), [(1, "100%"), (0.99999, "100%"), (0.0035, "0.35%"), (1e-38, "<0.01%")])
def test_shares_of_a_limit(fraction, shown):
    assert share(fraction) == shown


def test_a_bias_that_leaves_zero_has_not_grown_until_it_outgrows_the_weights(path):
    model, sizes = nn.Linear(4, 4), iter([0.001] * 4 + [0.01, 0.05, 0.1, 5, 50, 500])
    others = nn.Sequential(model, nn.Linear(4, 4))

    def step():
        nn.init.constant_(model.bias, next(sizes))
        others(torch.ones(4)).sum().backward()

    recorder.record(step, path, steps=10)
    growth = answer("timeline", path)["growth"]
    assert [(each["name"], each["step"]) for each in growth if each["quantity"] == "weight"] == [("0.bias", 7)]


def test_one_rank_of_several_is_said_to_be_that(path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    recorder.record(lambda: torch.ones(2).sum(), path)

    assert "this is rank 0 of 2 alone" in run("timeline", path).stdout
