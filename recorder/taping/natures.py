"""What the tape must know of a function of torch, worked out once from its name and the op table."""

import copy
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from recorder.rules import ops
from recorder.taping import assertions

_IN_PLACE_OPERATORS = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_CONVERSIONS = "array bool float int complex index format repr contains dlpack"
_WRITES = {f"__{name}__" for name in _IN_PLACE_OPERATORS.split()}
_READOUTS = {"item", "tolist", "numpy", *(f"__{name}__" for name in _CONVERSIONS.split())}
_ONLY_REPORT = ("item", "__float__", "__format__", "detach")
_NEVER_REPLAYED = ("__reduce_ex__", "__setstate__", "share_memory_", "record_stream")
_HOOKS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook")
_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_COLLECTIVES = ("torch.distributed", "torch._ops.c10d", "torch._ops._c10d")


class Nature:
    def __init__(self, func: Any) -> None:
        name: str = getattr(func, "__name__", "")
        schema = getattr(func, "_schema", None)
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
        name = name.partition(".")[0]
        facts, tags = ops.facts_of(ops.key_of(f"aten.{name.rstrip('_')}.default")), _tags_of(name)

        self.gets = attribute if name == "__get__" else ""
        self.sets = attribute if name == "__set__" else "requires_grad" if name == "requires_grad_" else ""
        is_named_in_place = name.endswith("_") and not name.endswith("__") and not self.sets
        self.writes = is_named_in_place or name in _WRITES
        self.writes_any_operand = schema is not None and schema.is_mutable and not self.writes
        self.reshapes = torch.Tag.inplace_view in tags
        self.is_collective = str(getattr(func, "__module__", "")).startswith(_COLLECTIVES)
        self.is_ignored = name in _NEVER_REPLAYED
        self.is_backward = func in _BACKWARDS
        self.hooks = name in _HOOKS
        # A function that is written in Python may call any op, but the tensor's own draw no random numbers.
        is_composed = isinstance(func, FunctionType) and not hasattr(torch.Tensor, name)
        self.may_be_random = is_composed or self.is_backward or torch.Tag.nondeterministic_seeded in tags
        self.reads_out = name in _READOUTS or facts.gives is not None
        self.asserts = name in assertions.FUNCTIONS
        self.chooses = facts.decides
        self.reads_elements = not (facts.reads_shape or facts.allocates or attribute)
        self.allocates = facts.allocates
        self.moves_batch = name in ("to", "cuda", "pin_memory")
        self.begins_step = name not in _ONLY_REPORT and not attribute
        self.is_pure = not (self.writes or self.writes_any_operand or self.sets or self.may_be_random or self.hooks)
        self.is_pure = self.is_pure and not self.is_collective
        self.deep_copies = name == "__deepcopy__"
        self.sets_item = name == "__setitem__"
        self.writes_part = self.sets_item or (facts.moves and not facts.overwrites_self)
        # The recorder sees these two through its patches on the tensor's class.
        self.replayed: Callable[..., Any] = partial(_call_method, name) if name in ("numpy", "tolist") else func
        self.replayed = _set_item if self.sets_item else copy.deepcopy if self.deep_copies else self.replayed
        self.replayed = _set_data if self.sets == "data" else self.replayed


def _call_method(name: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _set_item(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    """Returns the tensor, which may have a graph now."""
    tensor[index] = value
    return tensor


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, which keeps its graph but has other memory now."""
    tensor.data = data
    return tensor


def _tags_of(name: str) -> set[Any]:
    packet = getattr(torch.ops.aten, name, None) if name and not name.startswith("__") else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}
