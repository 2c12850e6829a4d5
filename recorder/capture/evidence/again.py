"""Runs a recorded op once more, without a trace in the run. Call inside `Unobserved`."""

from collections.abc import Mapping
from typing import Any

import torch

from recorder.capture.ledger.arguments import tensors_in
from recorder.capture.ledger.calls import Call
from recorder.tracefile.schema import OperandFlag

_READ = int(OperandFlag.READ)


def results_again(call: Call, dtypes: Mapping[torch.dtype, torch.dtype] | None = None) -> list[torch.Tensor]:
    """With `dtypes` in place of its own. Empty for an op that would leave a trace, or whose operands are gone."""
    operator, written = call.operator, call.form.written
    if not operator.name.startswith("aten.") or operator.is_random or operator.is_foreach or len(written) > 1:
        return []
    tensors = []
    for place, value in enumerate(call.inputs):
        tensor = call.operand(place)
        if tensor is None and value.layout.extent and not call.form.access[place] & _READ:
            tensor = value.layout.extent.new_tensor()
        if tensor is None:
            return []
        tensors.append(tensor.clone() if place in written else tensor)
    args, kwargs = call.form.rebuild(tensors, call.scalars)
    try:
        if dtypes:
            args, kwargs = _cast(args, dtypes), {name: _cast(each, dtypes) for name, each in kwargs.items()}
        with torch._C._DisableAutocast():
            results = tensors_in(operator.call(*args, **kwargs))
    except (RuntimeError, TypeError, ValueError):  # no memory, no such kernel, or an argument that a form does not keep
        return []
    return results if len(results) == len(call.outputs) else []


def _cast(argument: Any, dtypes: Mapping[torch.dtype, torch.dtype]) -> Any:
    if isinstance(argument, list):
        return [_cast(each, dtypes) for each in argument]
    if isinstance(argument, torch.Tensor):
        return argument.to(dtypes.get(argument.dtype, argument.dtype))
    return dtypes.get(argument, argument) if isinstance(argument, torch.dtype) else argument
