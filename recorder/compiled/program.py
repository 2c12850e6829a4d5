"""The graph that Inductor lowered, from the text that it keeps with each region, also in its caches."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from recorder.compiled import philox
from recorder.compiled.lines import Lines
from recorder.internals.private import Unobserved
from recorder.stacks.graphs import RERUNS, Line

_NOWHERE = Line("<compiled graph>", 1, "graph")
_REFUSED = {
    r"torch\.ops\.(_?c10d\w*|_dtensor|symm_mem)\.": "a collective",
    "triton_kernel_wrapper": "a Triton kernel",
    "with_effects": "an op with side effects",
    "inductor_randint": "random integers",
}
_REUSED = re.compile(r"^\s*\w+ = (?:reinterpret_tensor\()?(\w+)\b.*# reuse", re.MULTILINE)
_IN_PLACE_ON_LISTS = re.compile(r"torch\.ops\.aten\._foreach_\w+_\.\w+")


def _unobserved(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with Unobserved():
            return function(*args, **kwargs)

    return call


# Inductor's own ops give way to ones that draw its numbers, or that the op table and `replay` know.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "torch.ops.prims.inductor_seeds.default": _unobserved(philox.seeds),
    "torch.ops.prims.inductor_lookup_seed.default": _unobserved(operator.getitem),
    "torch.ops.prims.inductor_random.default": _unobserved(philox.random),
    "torch.ops.prims.convert_element_type.default": lambda tensor, dtype: tensor.to(dtype, copy=True),
}
NAMES = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan, "math": math, "operator": operator}


def text_of(graph: Any) -> str:
    """An inference graph's class has a name that is none."""
    return str(getattr(graph, "inductor_post_grad_graph_str", None) or "").replace("class <lambda>", "class Graph")


def why_not_again(text: str) -> str | None:
    if not text:
        return "this release of torch keeps no graph with it"
    return next((f"it holds {what}" for pattern, what in _REFUSED.items() if re.search(pattern, text)), None)


def overwritten_inputs(graph: Any, text: str) -> set[int]:
    """Those that it mutates, and those whose memory it reuses."""
    signature = re.sub(r'"[^"]*"', "", next(iter(re.findall(r"def forward\(self(.*)\):", text)), ""))
    reused = set(_REUSED.findall(graph.source_code or ""))
    places = {place for place, name in enumerate(re.findall(r", (\w+)", signature)) if name in reused}
    return places | set(graph.mutated_input_idxs)


class _Statement(NamedTuple):
    targets: list[str]
    code: CodeType  # of its value, with the user's file and line, which the recorder then finds in the stack
    stand_in: Callable[..., Any] | None


class Program:
    def __init__(self, definition: ast.ClassDef, lines: list[Line | None], constants: Mapping[str, Any]) -> None:
        inner = {
            each.name: Program(each, lines, constants) for each in definition.body if isinstance(each, ast.ClassDef)
        }
        forward = next(each for each in definition.body if isinstance(each, ast.FunctionDef))
        self._attributes = SimpleNamespace(**constants, **inner)
        self._parameters = [each.arg for each in forward.args.args[1:]]
        self._statements = [_compiled(each, lines[each.lineno] or _NOWHERE) for each in forward.body]

    @classmethod
    def parse(cls, text: str, constants: Mapping[str, Any]) -> "Program":
        definition = next(each for each in ast.parse(text).body if isinstance(each, ast.ClassDef))
        return cls(definition, Lines().of_text(text), constants)

    def __call__(self, *inputs: Any) -> Any:
        names = NAMES | {"self": self._attributes, **dict(zip(self._parameters, inputs, strict=True))}
        result = None
        try:
            for targets, code, names["_stand_in"] in self._statements:
                result = eval(code, names)  # torch's own text, from this process or from the cache that it runs
                names.update(dict.fromkeys(targets, result))
            return result
        finally:
            names.clear()


RERUNS.add(Program.__call__.__code__)


def _compiled(statement: Any, line: Line) -> _Statement:
    value, stand_in = statement.value, None
    if isinstance(value, ast.Call):
        name = ast.unparse(value.func)
        if stand_in := _STAND_INS.get(name):
            value.func = ast.Name("_stand_in", ast.Load())
        elif _IN_PLACE_ON_LISTS.fullmatch(name):  # the graph indexes its result, and the op itself returns none
            value = ast.BoolOp(ast.Or(), [value, value.args[0]])
    for node in ast.walk(value):
        vars(node).update(lineno=line.number, end_lineno=line.number, col_offset=0, end_col_offset=0)
    code = compile(ast.Expression(value), line.file, "eval")
    names: dict[str, Any] = {key: line.function for key in ("co_name", "co_qualname") if hasattr(code, key)}
    return _Statement(list(_targets(statement)), code.replace(**names), stand_in)


def _targets(statement: ast.stmt) -> Iterator[str]:
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return (node.id for node in stored)
