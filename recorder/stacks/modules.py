"""Finds modules in the running frames, and their parts by the paths that the user knows."""

import re
import sys
from collections.abc import Iterator

import torch
from torch.nn import Module

from recorder.stacks.frames import locals_of
from recorder.stacks.variables import frames_from, user_variables
from recorder.tracefile.schema import Role

_WRAPPER_PARTS = re.compile(r"(?:^|(?<=\.))_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)(?:\.|$)")
_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def modules_in_variables() -> list[Module]:
    return [item for _, item in user_variables() if issubclass(type(item), Module) and is_built(item)]


def running_modules() -> list[Module]:
    """Innermost first."""
    methods = (frame for frame in frames_from(sys._getframe()) if frame.f_code.co_varnames[:1] == ("self",))
    owners = (locals_of(frame).get("self") for frame in methods)
    return [owner for owner in owners if isinstance(owner, Module) and is_built(owner)]


def is_built(module: Module) -> bool:
    return "_modules" in vars(module) or "_actual_script_module" in vars(module)  # a traced one passes all on to that


def named_parts(root: Module) -> Iterator[tuple[str, Module]]:
    """Each part with its path, less the levels that DDP, `torch.compile` and the like add."""
    is_wrapper = isinstance(dict(root._modules.items()).get("_orig_mod", root), _WRAPPERS)  # no dict if scripted
    for path, part in root.named_modules():
        inner = _WRAPPER_PARTS.sub("", path).rstrip(".") if "_" in path else path
        yield inner.partition(".")[2] if is_wrapper else inner, part


def named_tensors(root: Module, prefix: str) -> Iterator[tuple[Role, str, torch.Tensor]]:
    seen: set[int] = set()
    for path, part in named_parts(root):
        start = f"{prefix}{path}." if path else prefix
        for role, tensors in ((Role.PARAMETER, part._parameters), (Role.BUFFER, part._buffers)):
            for name, tensor in tensors.items():
                if tensor is not None and id(tensor) not in seen and not torch.nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    yield role, start + name, tensor
