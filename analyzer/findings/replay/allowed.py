"""Decides what a trace may run. A trace can come from anyone, so whatever is not known as arithmetic is refused."""

import re
from typing import Any

import torch

from analyzer.findings.replay.recipe import ITEM_SIZES, CannotReplay
from analyzer.reading.model import Op, TensorArgument, TorchArgument
from recorder.rules.ops import facts_of, key_of

_TAGS = ("pointwise", "reduction")
_TYPES = {"Tensor", "int", "SymInt", "float", "bool", "complex", "number", "Device", "Generator", "str"}
# Text only ever chooses a variant of the arithmetic. No operator that takes a path or a message passes this.
_TEXT_ARGUMENTS = {"approximate", "rounding_mode", "reduce", "UPLO", "mode", "driver", "padding", "ord", "norm"}
_CONSTANTS = {
    "dtype": set(ITEM_SIZES),
    "layout": {"strided"},
    "memory_format": {"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"},
}


def find_operator(name: str) -> Any:
    match = re.fullmatch(r"aten\.(\w+)\.(\w+)", name, re.ASCII)
    if not match:
        raise CannotReplay(f"only torch's own `aten` operators are run, and `{name}` is not one")
    base, overload = match[1], "" if match[2] == "default" else match[2]
    # The registry is asked first, so that a name from the trace never reaches `getattr` unless it is an operator.
    if not any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(f"aten::{base}")):
        raise CannotReplay(f"torch {torch.__version__} has no operator `{name}`")
    operator = getattr(getattr(torch.ops.aten, base), match[2])
    if not (_is_arithmetic(operator, name) and all(map(_is_plain, operator._schema.arguments))):
        raise CannotReplay(f"`{name}` is not among the arithmetic operators that replay may run")
    return operator


def _is_arithmetic(operator: Any, name: str) -> bool:
    is_tagged = any(tag.name in _TAGS for tag in operator.tags)
    listed = is_tagged or name.startswith("aten._foreach_") or facts_of(key_of(name)).replayable
    return listed and torch._C._dispatch_has_kernel(operator.name())


def _is_plain(parameter: Any) -> bool:
    types = set(re.findall(r"\w+", str(parameter.type))) - {"Optional", "List"}
    return types <= _TYPES and ("str" not in types or parameter.name in _TEXT_ARGUMENTS)


def checked_arguments(operator: Any, op: Op) -> tuple[list[Any], dict[str, Any]]:
    """The op's arguments, by position and by keyword. Every name is the schema's, and every value is plain."""
    parameters = operator._schema.arguments
    if extra := set(op.arguments) - {parameter.name for parameter in parameters}:
        raise CannotReplay(f"`{op.name}` has no argument `{min(extra)}` in torch {torch.__version__}")
    positional, keywords = [], {}
    for parameter in parameters:
        if "Generator" in str(parameter.type):
            argument = None  # its state is restored into the default generator
        elif parameter.name in op.arguments:
            argument = _checked(op.arguments[parameter.name], parameter.name, len(op.inputs))
        elif parameter.has_default_value():
            argument = parameter.default_value
        else:
            raise CannotReplay(f"the trace lacks the argument `{parameter.name}` of `{op.name}`")
        if not parameter.kwarg_only:
            positional.append(argument)
        elif argument is not None or not parameter.has_default_value():
            keywords[parameter.name] = argument
    return positional, keywords


def _checked(argument: Any, name: str, inputs: int) -> Any:
    if isinstance(argument, list):
        return [_checked(item, name, inputs) for item in argument]
    if isinstance(argument, TensorArgument):
        plain = type(argument.position) is int and 0 <= argument.position < inputs
    elif isinstance(argument, TorchArgument):
        argument = TorchArgument(argument.kind, str(argument.name).removeprefix("torch."))
        plain = argument.kind == "device" or argument.name in _CONSTANTS.get(argument.kind, ())
    elif isinstance(argument, str):
        plain = name in _TEXT_ARGUMENTS and re.fullmatch(r"[a-zA-Z]{1,20}", argument) is not None
    else:
        plain = argument is None or isinstance(argument, int | float | complex)
    if not plain:
        raise CannotReplay(f"the argument `{name}` is not a tensor, a number or a plain option")
    return argument
