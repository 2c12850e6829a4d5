"""Views that hold their base's elements in another order, as results and as operands."""

import itertools

import pytest
import torch

from analyzer.findings.diff.order import frame
from analyzer.reading.model import Layout
from recorder.capture.ledger.values import Values
from tests.analyzer.diff.support import compare, record_pair

pytestmark = pytest.mark.without_pytest_frames


def heads(y):
    return y.view(2, 4, 2, 4)


WRONG = {
    "head split": (lambda y: heads(y).transpose(1, 2), lambda y: y.view(2, 2, 4, 4)),
    "square": (lambda y: y.T, lambda y: y),
    "permutes": (lambda y: y.view(4, 4, 4).permute(1, 2, 0), lambda y: y.view(4, 4, 4).permute(2, 0, 1)),
    "copy of another": (lambda y: y.view(4, 4, 4).mT, lambda y: y.view(4, 4, 4).transpose(0, 1).contiguous()),
    "turned slice": (lambda y: y[:4, :4].T, lambda y: y[:4, :4]),
    "slices": (lambda y: y.T[:4], lambda y: y[:4]),
    "expanded": (lambda y: y[0].expand(8, 8).T, lambda y: y[0].expand(8, 8)),
    "strided": (lambda y: y.as_strided((8, 8), (1, 8)), lambda y: y),
    "shifted": (lambda y: y[0].as_strided((8,), (1,), 8), lambda y: y[0]),
    "turned copy": (lambda y: y.T.contiguous().T, lambda y: y.T),
}
RIGHT = {
    "permute": (lambda y: heads(y).transpose(1, 2), lambda y: heads(y).permute(0, 2, 1, 3)),
    "contiguous": (lambda y: heads(y).transpose(1, 2), lambda y: heads(y).permute(0, 2, 1, 3).contiguous()),
    "two copies": (lambda y: y.T, lambda y: y.T.contiguous().clone().view(8, 8)),
    "there and back": (lambda y: y.T.unsqueeze(0).mT, lambda y: y[None]),
    "turned slice": (lambda y: y[:4, :4].T, lambda y: y[:4, :4].contiguous().T),
}


@pytest.fixture(params=["result", "operand", "borrowed summary"])
def use(request, monkeypatch):
    if request.param == "borrowed summary":  # as in the traces of older versions
        monkeypatch.setattr(Values, "summarise_in_order", lambda *_: None)
    return request.param


def answers(views, use, folder):
    def build(changed):
        x = torch.randn(8, 8)
        return lambda: views[changed](x * 2).cumsum(-1) if use == "operand" else views[changed](x * 2)

    paths = record_pair(build, folder, 2)
    return compare(*paths), compare(*paths[::-1])


@pytest.mark.parametrize("name", WRONG)
def test_another_order_never_agrees(name, use, tmp_path):
    for answer in answers(WRONG[name], use, tmp_path):
        if use == "borrowed summary" and answer.verdict == "inconclusive":
            assert "the step's result cannot be compared" in answer.gaps[0]
        else:
            assert answer.verdict == "different"
            assert answer.first.reason in ("structure", "argument")


@pytest.mark.parametrize("name", RIGHT)
def test_another_spelling_of_one_order_is_the_same(name, use, tmp_path):
    assert [answer.verdict for answer in answers(RIGHT[name], use, tmp_path)] == ["same", "same"]


def test_the_transpose_of_a_result_is_named(tmp_path):
    first = answers(WRONG["head split"], "result", tmp_path)[0].first
    assert (first.a.operator.key, first.b) == ("aten.transpose", None)


def test_a_symmetric_result_may_be_transposed(tmp_path):
    views = (lambda y: (y + y.T).T, lambda y: y + y.T)
    assert answers(views, "result", tmp_path)[0].verdict == "same"


def test_frames_are_equal_just_for_equal_orders():
    def layout(tensor):
        return Layout("int64", "cpu", tuple(tensor.shape), tensor.stride(), 8)

    plain = torch.arange(24).view(2, 3, 4)
    bases = plain, plain.mT.contiguous().mT, torch.zeros(2, 3, 9, dtype=torch.int64)[..., :4].copy_(plain)
    found = set()
    for base, order in itertools.product(bases, itertools.permutations(range(4))):
        view = base.view(2, 3, 2, 2).permute(order)
        found.add((frame(layout(view), layout(base)), tuple(view.flatten().tolist())))
    assert len(found) == len(dict(found)) == 24
