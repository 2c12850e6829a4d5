"""Writes a replay as a standalone script, with its data beside it.

Only what passed the allow-list becomes code. Other text from the trace goes into comments, as ASCII on one line.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from analyzer.findings.replay.execute import VERSION, Call
from analyzer.findings.replay.recipe import Input, Recipe
from analyzer.reading.model import TensorArgument, TorchArgument
from analyzer.words import contents, form, place

_START = '''\
"""Runs one PyTorch operator on the inputs that it had in a recorded run."""

from pathlib import Path

import numpy as np
import torch

device = {device}
data = np.load(Path(__file__).with_suffix(".npz"))


def load(name, dtype, shape, strides, device=device):
    raw = torch.tensor(data[name], device=device) if data[name].size else torch.zeros(0, dtype=dtype, device=device)
    return raw.view(dtype).as_strided(shape, strides)

'''
_END = """
outputs = list(result) if isinstance(result, (tuple, list)) else [result]
outputs = [output for output in outputs if isinstance(output, torch.Tensor)] + [{written}]
print("torch", torch.__version__, "on", device)
for position, output in enumerate(outputs):
    numbers = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output.double()
    nan, inf, neg_inf = (int(test(numbers).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
    print(f"output{{position}}: {{output.dtype}} {{list(output.shape)}}, {{nan}} nan, {{inf}} inf, {{neg_inf}} -inf")
    print(output)
"""


def write_script(recipe: Recipe, path: Path) -> None:
    """Writes `path`, and the data to the same name with `.npz`."""
    call = Call(recipe)
    arrays: dict[str, Any] = {name: np.frombuffer(given.data, np.uint8) for name, given in _distinct(recipe).items()}
    if recipe.generator_state:
        arrays["generator"] = np.frombuffer(recipe.generator_state, np.uint8)
    source = "\n".join(_lines(call))
    with path.with_suffix(".npz").open("wb") as file:
        np.savez_compressed(file, **arrays)
    path.write_text(source, encoding="ascii")


def _names(recipe: Recipe) -> list[str]:
    first: dict[int, str] = {}
    return [first.setdefault(id(given), f"input{position}") for position, given in enumerate(recipe.inputs)]


def _distinct(recipe: Recipe) -> dict[str, Input]:
    return dict(zip(_names(recipe), recipe.inputs, strict=True))


def _comment(content: str) -> str:
    return "# " + content.encode("unicode_escape").decode("ascii")


def _lines(call: Call) -> Iterator[str]:
    recipe, names = call.recipe, _names(call.recipe)
    op, on_gpu = recipe.op, recipe.device == "cuda"
    yield _START.format(device='"cuda" if torch.cuda.is_available() else "cpu"' if on_gpu else '"cpu"')
    yield _comment(f"Step {op.step}, {op.phase}, at {place(op.location)}; this script was made with torch {VERSION}.")
    if op.location and op.location.code:
        yield _comment(f"    {op.location.code}")
    for position, value in enumerate(op.outputs):
        yield _comment(f"Recorded output{position}: {form(value)}, {contents(value)}")
    if recipe.witness is not None:
        yield _comment("The inputs are one element of the recorded ones.")
    for name, given in _distinct(recipe).items():
        yield f"{name} = {_loading(name, given, on_gpu)}"
    if recipe.generator_state and recipe.device in ("cpu", "cuda"):
        setter = 'if device == "cuda":\n    torch.cuda' if on_gpu else "torch"
        yield f'{setter}.set_rng_state(torch.tensor(data["generator"]))'
    arguments = [_code(argument, names) for argument in call.positional]
    arguments += [f"{name}={_code(argument, names)}" for name, argument in call.keywords.items()]
    yield f"with torch.set_grad_enabled({recipe.grad_enabled}):"
    yield f"    result = torch.ops.{call.operator}({', '.join(arguments)})"
    yield _END.format(written=", ".join(names[position] for position in call.also_written()))


def _loading(name: str, given: Input, on_gpu: bool) -> str:
    device = ', "cpu"' if on_gpu and given.on_host else ""
    code = f'load("{name}", torch.{given.dtype}, {list(given.shape)}, {list(given.strides)}{device})'
    return ("-" if given.neg else "") + code + (".conj()" if given.conj else "")


def _code(argument: Any, names: list[str]) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(_code(item, names) for item in argument)}]"
    if isinstance(argument, TensorArgument):
        return names[argument.position]
    if isinstance(argument, TorchArgument):
        device = 'torch.device("cpu")' if argument.name == "cpu" else "torch.device(device)"
        return device if argument.kind == "device" else f"torch.{argument.name}"
    if isinstance(argument, complex):
        return f"complex({_code(argument.real, names)}, {_code(argument.imag, names)})"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f'float("{argument}")'
    return ascii(argument)
