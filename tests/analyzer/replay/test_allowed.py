"""A trace can come from anyone: it gets arithmetic run, and nothing else."""

import ast
from dataclasses import replace

import pytest
import torch

import recorder
from analyzer.findings.replay import replay
from analyzer.findings.replay.allowed import find_operator
from analyzer.findings.replay.recipe import CannotReplay
from analyzer.findings.replay.script import write_script
from analyzer.reading.model import Frame, Operator, TensorArgument, TorchArgument
from analyzer.reading.trace import Trace
from tests.support.commands import answer


@pytest.fixture
def trace(tmp_path):
    x = torch.zeros(3)
    recorder.record(lambda: torch.div(x, x, rounding_mode="floor"), tmp_path / "run.h5")
    with Trace(tmp_path / "run.h5") as opened:
        yield opened


def test_a_recorded_file_operation_is_not_repeated(tmp_path):
    file = tmp_path / "mapped"
    recorder.record(lambda: torch.from_file(str(file), shared=True, size=4), tmp_path / "run.h5", save_ops="*")
    file.unlink()
    found = answer("replay", tmp_path / "run.h5", "0:0")
    assert (found["op"]["op"], found["reproduced"]) == ("aten.from_file.default", None)
    assert not file.exists()


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.from_file.out",
        "aten.save.default",
        "aten._print.default",
        "aten._assert_async.msg",
        "aten.set_.source_Storage",
        "aten._unsafe_index.Tensor",
        "aten._backward.default",
        "aten.backward.default",
        "aten.manual_seed.default",
        "aten.__class__.default",
        "aten.div.__call__",
        "aten.div.Tensor\n",
        "aten.div.Tensor(1)",
        "c10d.allreduce_.default",
        "prims.div.default",
        "unknown",
    ],
)
def test_operators_that_are_refused(name):
    with pytest.raises(CannotReplay):
        find_operator(name)


@pytest.mark.parametrize("name", ["_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"])
def test_scaled_products_are_arithmetic(name):
    if not hasattr(torch.ops.aten, name):
        pytest.skip("this torch has no such op")
    assert find_operator(f"aten.{name}.default") is getattr(torch.ops.aten, name).default


@pytest.mark.parametrize(
    "arguments",
    [
        {"rounding_mode": "floor'); print('"},
        {"other": "floor"},
        {"other": TensorArgument(7)},
        {"other": TensorArgument("0")},
        {"other": TorchArgument("dtype", "load")},
        {"other": [TorchArgument("opaque", "float32")]},
        {"out=print(1), x": 1},
    ],
)
def test_arguments_that_are_refused(trace, arguments):
    op = trace.op("0:0")
    found = replay(trace, replace(op, arguments=op.arguments | arguments))
    assert (found.reproduced, found.attempts, found.recipe) == (None, (), None)


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (4,)},
        {"strides": (-1,)},
        {"strides": (9,)},
        {"shape": (1 << 40,)},
        {"dtype": "load"},
        {"strides": None},
    ],
)
def test_a_layout_that_does_not_fit_its_data(trace, layout):
    op = trace.op("0:0")
    value = replace(op.inputs[0], layout=replace(op.inputs[0].layout, **layout))
    found = replay(trace, replace(op, inputs=(value, value)))
    assert (found.reproduced, found.attempts) == (None, ())


def test_an_operator_of_a_newer_torch(trace):
    found = replay(trace, replace(trace.op("0:0"), operator=Operator("aten.div.Future", frozenset())))
    assert "has no operator `aten.div.Future`" in found.reason


def test_text_from_the_trace_is_only_ever_a_comment(trace, tmp_path):
    op, text = trace.op("0:0"), '"""\nprint(1)\rprint(2)\x0c\u2028\0 coding: utf-7 {0}\\'
    for name, shown in (("plain.py", op), ("odd.py", replace(op, stack=(Frame(text, 1, text, text),)))):
        write_script(replay(trace, shown).recipe, tmp_path / name)
    plain, odd = ((tmp_path / name).read_bytes() for name in ("plain.py", "odd.py"))
    assert b"print(2)" in odd
    assert ast.dump(ast.parse(odd)) == ast.dump(ast.parse(plain))
