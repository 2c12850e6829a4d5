"""The one pass over gradients and parameters that a watched step pays for. Call inside `Unobserved`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from recorder.capture.fastpath.twins import cpu_norms
from recorder.internals.tensors import PLAIN_TYPES, can_be_touched, unwrapped
from recorder.monitor.harm import Counts

Reading = float | torch.Tensor  # a number, or the one-element tensor in which a device will deliver it

_HALVES = (torch.float16, torch.bfloat16)
_NORMED_AS_THEY_ARE = (torch.float32, *_HALVES, torch.float64, torch.complex64, torch.complex128)


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's stored elements, in a dtype that has arithmetic. Empty where there are none to read."""
    plain: torch.Tensor = tensor if type(tensor) in PLAIN_TYPES else unwrapped(tensor)
    if plain.is_nested or not can_be_touched(plain):
        return torch.empty(0)
    if plain.layout is not torch.strided:
        plain = plain._values() if plain.is_sparse else plain.to_dense() if plain.is_mkldnn else plain.values()
    if plain.dtype in _NORMED_AS_THEY_ARE:
        return plain
    if plain.is_complex():
        return plain.to(torch.complex64)
    return plain.float() if str(plain.dtype).startswith("torch.float8") else torch.empty(0)


def is_hidden(tensor: torch.Tensor) -> bool:
    """Whether it has floats that cannot be read here, as a wrapper of several tensors has."""
    is_dense = type(tensor) in PLAIN_TYPES and not tensor.is_nested
    if is_dense or tensor.is_meta or not tensor.is_floating_point():
        return False
    plain = unwrapped(tensor)
    return bool(plain.numel()) and not _elements(plain).numel()


def norms(tensors: Sequence[torch.Tensor]) -> list[float]:
    """A finite norm proves a finite tensor; a norm may overflow, though. Waits once for each device."""
    return collect(start_norms(tensors))


def start_norms(tensors: Sequence[torch.Tensor]) -> list[Reading]:
    """Waits for no device."""
    found: list[Any] = cpu_norms(tensors)
    if None not in found:
        return found
    groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
    for place in [place for place, norm in enumerate(found) if norm is None]:
        found[place] = 0.0
        if (tensor := _elements(tensors[place])).numel():
            groups[tensor.device, tensor.dtype][place] = tensor
    for (_, dtype), group in groups.items():
        each = torch._foreach_norm(list(group.values()), 2, torch.float32 if dtype in _HALVES else None)
        for place, norm in zip(group, each, strict=True):
            found[place] = norm
    return found


def start_number(tensor: torch.Tensor) -> Reading:
    """A one-element tensor's number. Waits for no device."""
    elements = _elements(tensor)
    return number(elements) if elements.is_cpu else elements.real.sum()


def collect(readings: Sequence[Reading]) -> list[float]:
    """Waits once for each device."""
    found: list[Any] = list(readings)
    if {float}.issuperset(map(type, found)):
        return found
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for place in [place for place, reading in enumerate(found) if type(reading) is not float]:
        by_device[found[place].device].append(place)
    for places in by_device.values():
        for place, each in zip(places, torch.stack([found[place] for place in places]).tolist(), strict=True):
            found[place] = each
    return found


def counts(tensor: torch.Tensor) -> Counts:
    elements = _elements(tensor)
    return Counts(int(elements.isnan().sum()), int(elements.isinf().sum()))


def holds_only_negative_inf(tensor: torch.Tensor) -> bool:
    """Of all that is not finite."""
    elements = _elements(tensor)
    return not elements.is_complex() and bool((elements < math.inf).all())


def peak(tensor: torch.Tensor) -> float:
    elements = _elements(tensor)
    return float(elements.abs().max()) if elements.numel() else 0.0


def number(tensor: torch.Tensor) -> float:
    """A one-element tensor's number."""
    elements = _elements(tensor)
    return float(elements.item().real) if elements.numel() else 0.0
