"""The state of a thread that decides what a call of torch does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._device import DeviceContext

_C: Any = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Conditions(NamedTuple):
    has_grad: bool
    is_inference: bool
    autocasts: list[tuple[str, torch.dtype]]
    default_devices: list[DeviceContext]
    expected_depth: int  # of `recorder.expected()` blocks


def present_conditions(expected_depth: int) -> Conditions:
    devices = filter(_C.is_autocast_enabled, (*_AUTOCAST_DEVICES, _C._get_privateuse1_backend_name()))
    autocasts = [(device, _C.get_autocast_dtype(device)) for device in devices]
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    defaults = [mode for mode in modes if isinstance(mode, DeviceContext)]
    return Conditions(_C.is_grad_enabled(), _C.is_inference_mode_enabled(), autocasts, defaults, expected_depth)


@contextmanager
def under(conditions: Conditions, *, stays_compiled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if conditions.is_inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(conditions.has_grad))
        # The cache may hold casts that belong to the live graph, but Dynamo guards on its being on.
        for device, dtype in conditions.autocasts:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=stays_compiled))
        for mode in conditions.default_devices:
            _C._push_on_torch_function_stack(mode)
            stack.callback(_C._pop_torch_function_stack)
        yield
