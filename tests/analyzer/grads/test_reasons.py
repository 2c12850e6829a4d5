"""Each reason gives its status, and the line marked `# here`."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recorder
from tests.support.commands import answer


class Net(nn.Module):
    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 4), nn.Linear(4, 1), between

    def forward(self, x):
        return self.last(self.between(self.first(x).tanh())).square().mean()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def judge(tmp_path):
    def judge(step, status=1, steps=2):
        recorder.record(step, tmp_path / "run.h5", steps=steps)
        return {found["name"]: found for found in answer("grads", tmp_path / "run.h5", status=status)["parameters"]}

    return judge


def training(model, optimizer=None, dtype=torch.float32, forward=None, set_to_none=True):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(8, 4, dtype=dtype)

    def step():
        optimizer.zero_grad(set_to_none)
        (forward or model)(x).backward()
        optimizer.step()  # here, for an update

    return step


def check(found, status, reason, line="# here"):
    assert (found["status"], found["reason"]) == (status, reason)
    assert line in found["location"]["code"]
    assert found["location"]["file"] == __file__


def detached(hidden):
    logged = hidden.detach().mean()
    logged.item()
    cut = hidden.detach()  # here
    return cut * 2


def through_data(hidden):
    cut = hidden.data  # here
    return cut * 2


def detached_on_the_same_line(hidden):
    cut = hidden.exp().detach()  # here
    return cut * 2


def without_grad(hidden):
    with torch.no_grad():
        hidden = hidden * 2  # here
        hidden = hidden + 1
    return hidden.relu() + 1


def in_inference_mode(hidden):
    with torch.inference_mode():
        hidden = hidden * 2  # here
    return hidden.clone()


def through_integers(hidden):
    whole = (hidden * 10).long()  # here
    return whole.float()


def through_argmax(hidden):
    chosen = hidden.max(1).indices  # here
    return torch.eye(4)[chosen]


def wrapped_by_tensor(hidden):
    copy = torch.tensor(hidden)  # here
    return copy * 2


def wrapped_with_requires_grad(hidden):
    copy = torch.tensor(hidden, requires_grad=True)  # here
    return copy * 2


def wrapped_as_parameter(hidden):
    copy = nn.Parameter(hidden)
    return copy * 2  # here, since wrapping runs no op


def wrapped_as_new_leaf(hidden):
    copy = hidden.detach().requires_grad_()  # here
    return copy * 2


def wrapped_in_a_list(hidden):
    parts = hidden.sum(0)
    copy = torch.tensor([parts[0], parts[1], parts[2], parts[3]])  # here
    return copy * 2


def wrapped_losses(hidden):
    first, second = hidden.norm(), hidden.mean()
    both = torch.tensor([first, second], requires_grad=True)  # here
    return both.repeat(2)


def through_numpy(hidden):
    array = hidden.detach().numpy()  # here
    return torch.from_numpy(array * 2)


def through_item(hidden):
    size = hidden.norm()
    factor = size.item()  # here
    return torch.ones(4) * factor


def dropped(hidden):
    hidden.exp()  # here
    return torch.ones(4)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 4).long().float() / 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Swallow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2  # here

    @staticmethod
    def backward(ctx, grad):
        return None


def detached_after_a_custom_function(hidden):
    hidden = Double.apply(hidden)
    cut = hidden.detach()  # here
    return cut * 2


def detached_after_a_write_to_a_slice(hidden):
    buffer = torch.zeros(8, 4)
    buffer[:4] = hidden[:4]
    buffer[4:] = 1.0
    cut = buffer.detach()  # here
    return cut * 2


def rounded(hidden):
    whole = (hidden * 10).round()  # here
    return whole / 10


def dead(hidden):
    active = (hidden - 5).relu()  # here
    return active + 1


def root_of_zero(hidden):
    root = (hidden - hidden.detach()).sqrt()  # here
    return root + 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("between", "status", "reason"),
    [
        (detached, "none", "detach"),
        (through_data, "none", "detach"),
        (detached_on_the_same_line, "none", "detach"),
        (detached_after_a_custom_function, "none", "detach"),
        (detached_after_a_write_to_a_slice, "none", "detach"),
        (through_numpy, "none", "detach"),
        (without_grad, "none", "no-grad"),
        (in_inference_mode, "none", "no-grad"),
        (through_integers, "none", "integer"),
        (through_argmax, "none", "integer"),
        (wrapped_by_tensor, "none", "re-wrapped" if torch.__version__ >= "2.10" else "detach"),
        (wrapped_with_requires_grad, "none", "re-wrapped"),
        (wrapped_as_parameter, "none", "re-wrapped"),
        (wrapped_as_new_leaf, "none", "re-wrapped"),
        (wrapped_in_a_list, "none", "re-wrapped"),
        (wrapped_losses, "none", "re-wrapped"),
        (through_item, "none", "python-number"),
        (dropped, "none", "unused"),
        (Swallow.apply, "none", "backward-none"),
        (rounded, "zero", "all-zero"),
        (dead, "zero", "all-zero"),
    ],
)
def test_a_cut_between_two_layers(judge, between, status, reason):
    found = judge(training(Net(between)))
    check(found["first.weight"], status, reason)
    check(found["first.bias"], status, reason)
    assert found["last.weight"]["status"] == "ok"


def test_non_finite(judge):
    check(judge(training(Net(root_of_zero)), steps=1)["first.weight"], "non-finite", "non-finite")


def test_a_parameter_used_through_data(judge):
    model = Net()

    def forward(x):
        bias = model.first.bias.data  # here
        return model.last(x @ model.first.weight + bias).sum()

    found = judge(training(model, forward=forward))
    check(found["first.bias"], "none", "detach")
    assert found["first.weight"]["status"] == "ok"


def test_a_parameter_wrapped_as_a_new_leaf(judge):
    model = Net()

    def forward(x):
        bias = model.first.bias.detach().requires_grad_()  # here
        return model.last(x @ model.first.weight + bias).sum()

    check(judge(training(model, forward=forward))["first.bias"], "none", "re-wrapped")


def test_zeros_left_by_zero_grad_do_not_hide_a_cut(judge):
    model = Net(detached)
    model.first.weight.grad = torch.zeros(4, 4)
    check(judge(training(model, set_to_none=False))["first.weight"], "none", "detach")


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_with_no_input_that_requires_grad(judge):
    model = Net()

    def forward(x):
        hidden = checkpoint(model.first, x, use_reentrant=True)  # here
        return model.last(hidden).sum()

    found = judge(training(model, forward=forward))["first.weight"]
    check(found, "none", "no-grad")
    assert "use_reentrant=False" in found["remedy"]


def test_unused(judge):
    model = Net()
    model.spare = nn.Linear(2, 2)
    found = judge(training(model))["spare.weight"]
    assert (found["status"], found["reason"], found["location"]) == ("none", "unused", None)


def test_frozen_is_no_finding(judge):
    model = Net()
    model.first.requires_grad_(False)
    check(judge(training(model), status=0)["first.weight"], "frozen", "frozen", "self.first(x)")


def test_in_no_optimizer(judge):
    model = Net()
    found = judge(training(model, torch.optim.SGD(model.last.parameters(), lr=0.1)))
    check(found["first.weight"], "not-updated", "no-optimizer", "self.first(x)")
    assert (found["first.weight"]["moved"], found["last.weight"]["moved"]) == (False, True)


def test_a_bare_parameter_in_no_optimizer(judge):
    temperature = nn.Parameter(torch.ones(()))

    def scaled(hidden):
        return hidden * temperature  # here

    check(judge(training(Net(scaled)))["temperature"], "not-updated", "no-optimizer")


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_update_lost_to_rounding(judge, options):
    model = Net().bfloat16()
    found = judge(training(model, torch.optim.Adam(model.parameters(), lr=1e-7, **options), torch.bfloat16))
    check(found["first.weight"], "not-updated", "rounding", "# here, for an update")
    assert "bfloat16" in found["first.weight"]["explanation"]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_group_with_a_learning_rate_of_zero(judge, optimizer, options):
    model = Net()
    groups = [{"params": model.first.parameters(), "lr": 0.0}, {"params": model.last.parameters()}]
    found = judge(training(model, optimizer(groups, lr=0.1, **options)))
    check(found["first.weight"], "not-updated", "zero-lr", "# here, for an update")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradient_cleared_before_the_update(judge, set_to_none):
    model, x = Net(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(x).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()  # here

    found = judge(step)["first.weight"]
    assert (found["status"], found["reason"]) == ("not-updated", "cleared")
    assert set_to_none or "# here" in found["location"]["code"]  # an update that runs no op leaves no line


def test_gradient_not_requested(judge):
    model, x = Net(), torch.randn(8, 4)
    found = judge(lambda: model(x).backward(inputs=list(model.last.parameters())))
    check(found["first.weight"], "none", "not-requested", "self.first(x)")


@pytest.mark.parametrize("copy", [lambda leaf: leaf.to(torch.float32), lambda leaf: leaf.float().reshape(2, 2).t()])
def test_the_model_reads_a_copy_of_the_optimizers_tensor(judge, copy):
    leaf = nn.Parameter(torch.randn(4, dtype=torch.float64))
    weight, optimizer = copy(leaf), torch.optim.SGD([leaf], lr=0.1)

    def step():
        loss = weight.square().sum()  # here
        loss.backward()
        optimizer.step()

    check(judge(step)["leaf"], "not-updated", "not-leaf")


def test_a_copy_made_while_recording_is_blamed_on_its_own_line(tmp_path):
    with recorder.Recorder(tmp_path / "run.h5"):
        leaf = nn.Parameter(torch.randn(4, dtype=torch.float64))
        weight = leaf.to(torch.float32)  # here
        optimizer = torch.optim.SGD([leaf], lr=0.1)
        for _ in range(3):
            weight.square().sum().backward()
            optimizer.step()
    (found,) = answer("grads", tmp_path / "run.h5", status=1)["parameters"]
    check(found, "not-updated", "not-leaf")


def test_a_parameter_that_to_turned_into_a_plain_tensor(judge):
    model = Net()
    model.gain = nn.Parameter(torch.ones(4, dtype=torch.float64)).to(torch.float32)

    def scaled(hidden):
        return hidden * model.gain  # here

    model.between = scaled
    (found,) = (found for found in judge(training(model)).values() if found["status"] != "ok")
    check(found, "not-updated", "not-leaf")


def test_a_named_weight_that_a_reshape_made_no_leaf(judge):
    def step():
        weight = torch.randn(6, requires_grad=True).reshape(2, 3)  # here
        recorder.name(weight, "weight").square().sum().backward()

    check(judge(step)["weight"], "none", "not-leaf")


def test_named_activations_say_where_they_were_cut(judge):
    def between(hidden):
        recorder.name(hidden, "before")
        cut = hidden.detach()  # here
        return recorder.name(cut * 2, "after")

    found = judge(training(Net(between)))
    check(found["before"], "none", "detach")
    check(found["after"], "none", "detach")
    assert not found["after"]["trainable"]


def test_a_bias_that_the_loss_cancels_is_no_finding(judge):
    model = Net()

    def forward(x):
        scores = model.last(model.first(x) * 3)  # here
        return (scores.softmax(0) * x).square().sum()

    found = judge(training(model, torch.optim.SGD(model.parameters(), lr=0.01), forward=forward), status=0, steps=4)
    check(found["last.bias"], "not-updated", "negligible")


def test_an_optimizer_that_leaves_a_parameter_out(judge):
    class OnlyMatrices(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                if parameter.dim() == 2:
                    parameter.sub_(parameter.grad)  # here

    model = Net()
    check(judge(training(model, OnlyMatrices(model.parameters(), {})))["first.bias"], "not-updated", "not-written")


@pytest.mark.stays_compiled
def test_a_cut_inside_a_compiled_region(judge):
    step = training(torch.compile(Net(lambda hidden: hidden.detach()), backend="aot_eager"))
    step()
    found = judge(step).values()
    assert [(each["status"], each["reason"]) for each in found] == [("none", "compiled")] * 2 + [("ok", None)] * 2
