"""Gradient size from layer to layer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from analyzer.findings.grads.answer import Layer
from analyzer.findings.grads.norms import total_norm
from analyzer.findings.grads.reasons import Reasons
from analyzer.findings.grads.sightings import Sighting
from analyzer.reading.model import Value

_STEEP = 1e3  # between the first layer and the last
_STEADY = 0.75  # the share of neighbouring layers that must follow the trend


def layers_of(reasons: Reasons, sightings: Mapping[str, Sighting]) -> tuple[Layer, ...]:
    step = reasons.step
    norms = {name: found.norm for name, found in sightings.items() if found.norm is not None and found.leaf}
    uses = {name: reasons.first_use(sightings[name]) for name in norms}
    members = defaultdict[str, list[tuple[float, Value]]](list)
    for name in sorted(uses, key=lambda name: len(step) if uses[name] is None else uses[name] or 0):
        members[name.rpartition(".")[0] or name].append((norms[name], step.value(sightings[name].value)))
    return tuple(_layer(name, found) for name, found in members.items())


def _layer(name: str, members: Sequence[tuple[float, Value]]) -> Layer:
    elements = sum(value.layout.numel for _, value in members)
    root = math.sqrt(max(elements, 1))
    weights = [value.summary.rms * math.sqrt(value.layout.numel) for _, value in members if value.summary]
    gradient = total_norm([norm for norm, _ in members])
    return Layer(name, elements, gradient / root, math.hypot(*weights) / root if weights else None)


def trend_of(layers: Sequence[Layer]) -> Literal["vanishing", "exploding"] | None:
    sizes = [layer.gradient_rms for layer in layers if 0 < layer.gradient_rms < math.inf]
    if len(sizes) < 3:
        return None
    stride = max(1, len(sizes) // 8)  # so that layers of different kinds within a block do not hide the trend
    pairs = list(zip(sizes, sizes[stride:], strict=False))
    rising = sum(earlier < later for earlier, later in pairs) / len(pairs)
    if sizes[0] * _STEEP < sizes[-1] and rising >= _STEADY:
        return "vanishing"
    if sizes[0] > sizes[-1] * _STEEP and 1 - rising >= _STEADY:
        return "exploding"
    return None
