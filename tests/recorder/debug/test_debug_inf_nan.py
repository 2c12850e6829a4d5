import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import recorder
from tests.support.processes import assert_nothing_is_left, steps_in

pytestmark = pytest.mark.filterwarnings("error::recorder.RecorderWarning")


def output_of(func, **options):
    file = io.StringIO()
    recorder.debug_inf_nan(func, **{"report_every_op_call": False, "file": file} | options)
    assert_nothing_is_left()
    assert not torch.is_anomaly_enabled()
    return file.getvalue()


def findings(text):
    return [line[4:].partition(":")[0] for line in text.splitlines() if line.startswith("--> ") and " in aten." in line]


def overflow_then_divide():
    large = torch.tensor([1.0, 200.0]).exp()
    return (large / large).sum()


def test_it_lists_ops_to_stdout_and_stops_after_the_first(capsys):
    assert recorder.debug_inf_nan(overflow_then_divide) is None
    text = capsys.readouterr().out
    assert "--- op aten::exp\n--> inf in aten.exp.default: 1 +inf in float32 [2]\n    born here" in text
    assert "large = torch.tensor([1.0, 200.0]).exp()" in text
    assert "div." not in text and text.count("File ") == 1


def test_it_goes_on_if_asked():
    text = output_of(overflow_then_divide, stop_reporting_after_first_inf_nan=False)
    assert findings(text) == ["inf in aten.exp.default", "nan in aten.div.Tensor", "nan in aten.sum.default"]
    assert "--- op" not in text and text.count("in overflow_then_divide") == 3


@pytest.mark.parametrize("how", ["with_grad", "own backward", "checkpoint", "reentrant"])
def test_a_backward_op_is_shown_with_its_forward_stack(how):
    weight = torch.zeros(3, requires_grad=True)

    def root(x):
        return x.sqrt()

    def func():
        is_plain = how in ("with_grad", "own backward")
        loss = (root(weight) if is_plain else checkpoint(root, weight, use_reentrant=how == "reentrant")).sum()
        return loss.backward() if how == "own backward" else loss

    text = output_of(func, with_grad=how != "own backward")
    assert findings(text) == ["inf in aten.div.Tensor"]
    assert "`SqrtBackward0`" in text and "return x.sqrt()" in text
    assert weight.grad.isinf().all()


def test_without_with_grad_there_is_no_backward():
    weight = torch.zeros(3, requires_grad=True)
    assert output_of(lambda: weight.sqrt().sum()).startswith("all values stayed finite")
    assert weight.grad is None


def test_a_nan_that_its_node_discards_is_no_finding():
    weight = torch.zeros(3, requires_grad=True)
    assert output_of(weight.norm, with_grad=True).startswith("all values stayed finite")
    assert weight.grad.isfinite().all()


def test_a_parameter_that_was_broken_already_is_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[1].weight.data[0, 0] = math.nan
    text = output_of(lambda: model(torch.ones(1, 2)))
    assert text.startswith("--> parameter `1.weight` was broken already")
    assert findings(text) == ["nan in aten.addmm.default"]
    assert "born here" not in text and "in module `1`" in text


def test_a_broken_batch_is_named():
    batch = torch.tensor([1.0, math.inf])
    assert output_of(lambda: batch * 2).startswith("--> `batch` was broken already")


@pytest.mark.parametrize("source", ["constant", "outside"])
def test_a_mask_does_not_use_up_the_first_report(source):
    outside = torch.full((3, 3), -math.inf).triu(1)

    def func():
        mask = outside if source == "outside" else torch.full((3, 3), -math.inf).triu(1)
        return (torch.ones(2, 3, 3) + mask).softmax(-1).log()

    text = output_of(func)
    assert findings(text) == ["inf in aten.log.default"]
    assert "as a mask" in text


def test_an_overflow_cannot_hide_behind_a_mask():
    text = output_of(lambda: torch.tensor([1.0, -1e30]).masked_fill(torch.tensor([True, False]), -math.inf).half())
    assert findings(text) == ["inf in aten._to_copy.default"]


def test_a_mask_that_reaches_the_result_is_reported():
    assert findings(output_of(lambda: torch.full((2,), -math.inf).sum())) == ["inf in aten.sum.default"]
    assert "--> inf in the result" in output_of(lambda: torch.full((2,), -math.inf))


def test_writes_in_place_are_seen():
    values = [torch.ones(2), torch.zeros(2)]
    text = output_of(lambda: torch._foreach_reciprocal_(values))
    assert findings(text) == ["inf in aten._foreach_reciprocal_.default"] and "born here" in text


def test_memory_that_was_never_written_is_no_finding():
    def func():
        scratch = torch.empty(4)
        scratch.numpy()[:] = math.nan  # what the allocator might have left there
        scratch[torch.tensor([0, 1])] = torch.ones(2)
        return scratch[:2].sum()

    assert output_of(func).startswith("all values stayed finite")


def test_a_healthy_model_is_clean_and_gets_the_same_gradients():
    def gradients(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.BatchNorm1d(2), nn.LogSoftmax(-1))
        run(lambda: F.ctc_loss(model(torch.randn(6, 2, 8)), torch.tensor([[1, 2], [3, 4]]), [6, 5], [2, 2]))
        return [parameter.grad for parameter in model.parameters()]

    texts = []
    checked = gradients(lambda func: texts.append(output_of(func, with_grad=True)))
    assert texts[0].startswith("all values stayed finite")
    assert all(map(torch.equal, checked, gradients(lambda func: func().backward())))


def test_it_sees_inside_compiled_code():
    compiled = torch.compile(lambda x: x.log() + 1, backend=lambda *_: pytest.fail("it was compiled"))
    assert findings(output_of(lambda: compiled(torch.zeros(2)))) == ["inf in aten.log.default"]


def test_it_sees_inside_function_transforms():
    slopes = torch.vmap(torch.func.grad(lambda x: x.sqrt().sum()))
    assert findings(output_of(lambda: slopes(torch.zeros(2, 2)))) == ["inf in aten.div.Tensor"]


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no fp4")
def test_a_tensor_that_cannot_be_read_does_not_pass_for_finite():
    with pytest.warns(recorder.RecorderWarning, match="could not check"):
        text = output_of(lambda: torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert text.startswith("some ops could not be checked")


def test_it_runs_inside_a_recording(tmp_path):
    file = io.StringIO()
    recorder.record(lambda: recorder.debug_inf_nan(overflow_then_divide, file=file), tmp_path / "run.h5")
    assert findings(file.getvalue()) == ["inf in aten.exp.default"]
    assert steps_in(tmp_path / "run.h5") == [0]


@pytest.mark.parametrize(
    ("func", "options", "error", "message"),
    [
        (torch.ones(1), {}, TypeError, "`func` must be a function"),
        (list, {"file": "log.txt"}, TypeError, "`file` must be an open text file"),
        (list, {"with_grad": True}, TypeError, "must return the loss as a tensor, not list"),
        (lambda: 1 / 0, {}, ZeroDivisionError, "division"),
    ],
)
def test_errors_leave_nothing_behind(func, options, error, message):
    with pytest.raises(error, match=message):
        recorder.debug_inf_nan(func, **options)
    assert_nothing_is_left()
    assert not torch.is_anomaly_enabled()
