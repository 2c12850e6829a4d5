"""The op table knows an op by its full name, and one entry teaches both packages a new one."""

import pytest
import torch

import recorder
from recorder.rules import ops
from tests.support.traces import analyse


@torch.library.custom_op("mylib::div", mutates_args=())
def div(self: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return self / other


@torch.library.custom_op("mylib::exp", mutates_args=())
def exp(self: torch.Tensor) -> torch.Tensor:
    return self.exp()


@torch.library.custom_op("mylib::log", mutates_args=())
def log(self: torch.Tensor) -> torch.Tensor:
    return self.log()


@torch.library.custom_op("mylib::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    return x.sqrt()


@pytest.fixture
def culprit(tmp_path):
    def find(loss):
        weight = torch.ones(2, 3, requires_grad=True)
        recorder.record(lambda: loss(weight).sum().backward(), tmp_path / "run.h5")
        return analyse(tmp_path / "run.h5").culprit

    return find


@pytest.mark.parametrize("name", ["aten.div.Tensor", "aten.div.out", "aten.div_.Scalar", "aten._foreach_div_.List"])
def test_variants_share_an_entry(name):
    assert ops.key_of(name) == "aten.div"


@pytest.mark.parametrize("name", ["div", "where", "softmax", "clone", "empty_like", "mm", "linalg_inv"])
def test_a_namesake_has_no_facts(name):
    assert ops.facts_of(f"mylib.{name}") == ops.Facts() != ops.facts_of(f"aten.{name}")


def test_a_namesake_gets_no_cause(culprit):
    ones, zeros, large = torch.ones(3), torch.zeros(3), torch.full((3,), 100.0)
    assert culprit(lambda weight: weight * torch.div(ones, zeros)).cause == "division-by-zero"
    assert culprit(lambda weight: weight * div(ones, zeros)).cause == "unknown"
    assert culprit(lambda weight: weight * torch.exp(large)).cause == "overflow"
    assert culprit(lambda weight: weight * exp(large)).cause == "unknown"


@pytest.mark.parametrize(("logarithm", "blamed"), [(torch.log, "aten._softmax"), (log, "mylib.log")])
def test_a_namesake_makes_no_mask(culprit, logarithm, blamed):
    keep = torch.tensor([[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]])
    assert culprit(lambda weight: (weight + logarithm(keep)).softmax(-1)).op.operator.short_name == blamed


def test_one_entry_gives_a_new_op_its_cause(culprit):
    ops._op("mylib.root", "pointwise", fails=ops._domain(0, of="x"))
    found = culprit(lambda weight: weight * root(torch.tensor([4.0, -2.0, 1.0])))
    assert (found.cause, found.explanation) == ("out-of-domain", "-2.0 is outside the domain of root")
    assert found.remedy == "clamp the operand to just above 0"
