"""Runs in which everything learns give no finding, and the sizes are right."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recorder
from tests.analyzer.grads.test_reasons import Double, Net, detached, training
from tests.support.commands import answer, error, run


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "run.h5"


def statuses(path, *options):
    found = answer("grads", path, *options)
    assert found["verdict"] == "clean"
    return {parameter["name"]: parameter["status"] for parameter in found["parameters"]}


ALL_OK = dict.fromkeys(["first.weight", "first.bias", "last.weight", "last.bias"], "ok")


@pytest.mark.parametrize(
    "between",
    [
        Double.apply,
        lambda hidden: hidden + (hidden.round() - hidden).detach(),
        lambda hidden: checkpoint(torch.sin, hidden, use_reentrant=True),
        lambda hidden: checkpoint(torch.sin, hidden, use_reentrant=False),
    ],
)
def test_deliberate_cuts_with_a_way_round(path, between):
    recorder.record(training(Net(between)), path, steps=2)
    assert statuses(path) == ALL_OK


def test_a_zero_gradient_in_the_first_step_only(path):
    model = Net()
    nn.init.zeros_(model.last.weight)
    recorder.record(training(model), path, steps=2)
    assert statuses(path) == ALL_OK
    first = answer("grads", path, "--step", 0, status=1)["parameters"]
    assert {found["name"] for found in first if found["status"] == "zero"} == {"first.weight", "first.bias"}


def test_accumulation_over_steps(path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recorder.Recorder(path) as rec:
        for number in range(3):
            with rec.step():
                model(torch.randn(8, 4)).backward()
                if number == 1:
                    optimizer.step()
                    optimizer.zero_grad()
    assert statuses(path) == ALL_OK


def test_two_optimizers_that_take_turns(path):
    generator, critic = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 1))
    first, second = (torch.optim.SGD(model.parameters(), lr=0.1) for model in (generator, critic))
    with recorder.Recorder(path):
        for _ in range(2):
            fake = generator(torch.randn(8, 4))
            critic(fake.detach()).mean().backward()
            second.step()
            critic(fake).mean().backward()
            first.step()
    assert list(statuses(path).values()) == ["ok"] * 4


def test_updates_by_hand(path):
    weight, x = torch.randn(4, requires_grad=True), torch.randn(4)

    def step():
        (weight @ x).square().backward()
        with torch.no_grad():
            weight.sub_(0.1 * weight.grad)

    recorder.record(step, path)
    (found,) = answer("grads", path)["parameters"]
    assert (found["name"], found["status"], found["moved"]) == ("weight", "ok", True)


def test_an_input_that_requires_grad_needs_no_optimizer(path):
    model, points = Net(), torch.randn(8, 4, requires_grad=True)

    def forward(_):
        (slope,) = torch.autograd.grad(model(points), points, create_graph=True)
        return slope.square().sum()

    recorder.record(training(model, forward=forward), path, steps=2)
    assert set(statuses(path).values()) == {"ok"}


def test_nor_does_a_converted_one(path):
    model, points = Net(), torch.randn(32, dtype=torch.float64, requires_grad=True).float().view(8, 4)
    recorder.record(training(model, forward=lambda _: model(points)), path, steps=2)
    assert set(statuses(path).values()) == {"ok"}


def test_a_teacher_and_an_empty_parameter_are_listed_but_no_finding(path):
    student, teacher = Net(), Net()
    student.empty = nn.Parameter(torch.zeros(0))

    def forward(x):
        output = student(x) + student.empty.sum()
        with torch.no_grad():
            target = teacher(x)
        return (output - target).square()

    recorder.record(training(student, forward=forward), path)
    assert statuses(path) == {**ALL_OK, "empty": "zero", **{f"teacher.{name}": "none" for name in ALL_OK}}


def test_named_batches_and_activations(path):
    model = Net(lambda hidden: recorder.name(hidden, "hidden"))

    def forward(x):
        recorder.name(model.first.weight.t(), "transposed").sum()
        return model(recorder.name(x, "batch"))

    recorder.record(training(model, forward=forward), path, steps=2)
    assert statuses(path) == {**ALL_OK, "hidden": "ok", "batch": "frozen", "transposed": "none"}


def test_tensors_that_share_a_name_are_judged_apart(path):
    used, spare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([used, spare], lr=0.1)
    with recorder.Recorder(path) as rec:
        rec.name(spare, "weight")
        rec.name(used, "weight").sum().backward()
        optimizer.step()
    found = answer("grads", path, status=1)["parameters"]
    assert [(each["name"], each["status"]) for each in found] == [("weight", "ok"), ("weight#2", "none")]


@pytest.mark.parametrize(("steps", "verdict"), [(1, "inconclusive"), (6, "clean")])
def test_a_scaler_that_overflows_at_first(path, steps, verdict):
    model, x = Net(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x)
        scaler.scale(loss.float()).backward()
        scaler.step(optimizer)
        scaler.update()

    recorder.record(step, path, steps=steps)
    found = answer("grads", path, status=0 if verdict == "clean" else 2)
    assert found["verdict"] == verdict
    if verdict == "clean":
        norms = {parameter["name"]: parameter["gradient_norm"] for parameter in found["parameters"]}
        assert norms == {name: pytest.approx(p.grad.norm().item(), 1e-4) for name, p in model.named_parameters()}


def test_without_a_backward_pass_it_cannot_tell(path):
    model = Net()
    recorder.record(lambda: model(torch.randn(8, 4)), path)
    found = answer("grads", path, status=2)
    assert {parameter["reason"] for parameter in found["parameters"]} == {"no-backward"}


@pytest.mark.parametrize(("gain", "trend"), [(0.2, "vanishing"), (1.0, None), (5.0, "exploding")])
def test_gradient_size_by_layer(path, gain, trend):
    blocks = [(nn.Linear(8, 8), nn.LayerNorm(8, elementwise_affine=False)) for _ in range(10)]
    model = nn.Sequential(*(part for block in blocks for part in block))
    for _, norm in blocks:
        norm.register_full_backward_hook(lambda _, __, received: (received[0] * gain,))
    for linear, _ in blocks:
        nn.init.orthogonal_(linear.weight)
    recorder.record(lambda: (model(torch.randn(16, 8)) * torch.randn(16, 8)).sum().backward(), path)
    found = answer("grads", path)
    assert found["trend"] == trend
    assert [layer["name"] for layer in found["layers"]] == [str(index) for index in range(0, 20, 2)]
    gradients = torch.cat([parameter.grad.flatten() for parameter in model[4].parameters()])
    assert found["layers"][2]["gradient_rms"] == pytest.approx(gradients.square().mean().sqrt().item(), 1e-4)
    assert (f"{trend}: " in run("grads", path).stdout) == bool(trend)


def test_the_terminal_names_each_cause_once(path):
    recorder.record(training(Net(detached)), path)
    result = run("grads", path)
    assert result.stdout.startswith("2 of 4 trainable tensors did not learn in 1 step")
    assert result.stdout.count("cut = hidden.detach()") == 1
    assert "affects `first.weight`, `first.bias`" in result.stdout
    assert "nearest: 0" in error("grads", path, "--step", 7)
    assert "nearest: 0" in error("grads", path, "--rank", 3)
