"""Where an op is, and what a tensor is called, in the terms of the user's code."""

import os
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from recorder.stacks.cells import cell_of
from recorder.stacks.modules import modules_in_variables, named_tensors, running_modules
from recorder.stacks.sources import origin_of, within_torch
from recorder.stacks.variables import variable_name

_ENTRY = os.path.join(os.path.dirname(__file__), "debug_inf_nan.py")
_PLUMBING = ("nn/modules/module.py", "_ops.py", "_tensor.py", "autograd/", "fx/traceback.py", "_dynamo/", "_compile.py")


def current_stack() -> str:
    return _trimmed(traceback.format_stack())


def forward_stack(node: Any) -> str:
    """Empty for a node that was made before the call."""
    return _trimmed(node.metadata.get("traceback_", ()))


def _trimmed(entries: Iterable[str]) -> str:
    """The formatted frames from `func` inwards, less the recorder's own and torch's plumbing."""
    kept: list[str] = []
    for entry in entries:
        file = entry.partition('File "')[2].partition('", line ')[0]
        if file == _ENTRY:
            kept.clear()
        elif not file or not _is_noise(file):
            cell = cell_of(file)
            kept.append(entry if cell is None else entry.replace(f'File "{file}"', f"cell {cell}", 1))
    return "".join(kept)


def _is_noise(file: str) -> bool:
    return origin_of(file) == "recorder" or within_torch(file).startswith(_PLUMBING)


def current_module() -> str:
    """The path of the innermost running module within the outermost, or ""."""
    running = running_modules()
    for root in reversed(running):
        for path, part in root.named_modules():
            if part is running[0]:
                return path or type(part).__name__
    return ""


def name_of(tensor: torch.Tensor) -> str:
    """Such as "parameter `fc.weight`", "`batch`" or "a tensor"."""
    for root in _visible_modules():
        for role, name, candidate in named_tensors(root, ""):
            if candidate is tensor or candidate is tensor._base:
                return f"{role.name.lower()} `{name}`"
    name = variable_name(tensor) or (variable_name(tensor._base) if tensor._base is not None else "")
    if isinstance(tensor, torch.nn.Parameter):
        return f"parameter `{name}`" if name else "a parameter"
    return f"`{name}`" if name else "a tensor"


def _visible_modules() -> Iterator[Module]:
    yield from reversed(running_modules())
    yield from modules_in_variables()
