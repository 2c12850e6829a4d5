"""Writes a script that shows a nan of the compiled kernels' own making, for a bug report to PyTorch."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recorder.tracefile import files

_SCRIPT = '''"""This graph stays finite eagerly, and makes an inf or a nan under torch.compile.

Seen with torch {version}. Its inputs are in the .npz file of the same name.
"""

import math
import operator
from math import inf, nan
from pathlib import Path

import numpy as np
import torch
from torch import device

SAVED = np.load(Path(__file__).with_suffix(".npz"))


def saved(name, dtype, shape, strides, where):
    elements = torch.from_numpy(SAVED[name]).view(dtype).reshape(shape).to(where)
    return elements if 0 in strides else torch.empty_strided(shape, strides, dtype=dtype, device=where).copy_(elements)


{graph}


def non_finite(run):
    inputs = [
{inputs}
    ]
    torch.manual_seed(0)
    with torch.no_grad():
        tensors = [each for each in (*run(*inputs), *inputs) if isinstance(each, torch.Tensor)]
    return sum(int((~each.isfinite()).sum()) for each in tensors)


graph = {name}()
{constants}eager, compiled = non_finite(graph), non_finite(torch.compile(graph, fullgraph=True))
print(f"inf or nan: {{eager}} eagerly, {{compiled}} compiled")
raise SystemExit(compiled > eager)
'''


def write_reproducer(path: Path, text: str, inputs: Sequence[Any], constants: Mapping[str, Any]) -> None:
    """It leaves out the comments that quote the user's source. Call inside `Unobserved`."""
    arrays: dict[str, Any] = {}

    def spelled(name: str, item: Any) -> str:
        if not isinstance(item, torch.Tensor):
            return repr(item)
        arrays[name] = item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return f"saved({name!r}, {item.dtype}, {tuple(item.shape)}, {item.stride()}, {str(item.device)!r})"

    script = _SCRIPT.format(
        version=torch.__version__,
        graph=re.sub(r"^ *#.*\n", "", text, flags=re.MULTILINE).strip(),
        name=re.findall(r"class (\w+)", text)[0],
        inputs="\n".join(f"        {spelled(f'input{place}', item)}," for place, item in enumerate(inputs)),
        constants="".join(f"graph.{name} = {spelled(name, item)}\n" for name, item in constants.items()),
    )
    for each in (path, path.with_suffix(".npz")):
        files.move_aside(each)
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    path.write_text(script, "utf-8")
