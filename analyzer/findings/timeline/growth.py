"""Which activations and gradients left their early level, and when."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal

from analyzer.findings.timeline.answer import Growth

GROWN = 10.0  # times the early level, at the end
RISING = 2.0  # times the early level, ever since the growth began

_ByStep = Mapping[int, Mapping[str, float]]


def find_growth(activations: _ByStep, gradients: _ByStep) -> tuple[Growth, ...]:
    """Within a step, activations come in the order they were made, since each passes its growth on to the next."""
    modules = sorted(
        _grown(activations, "activation"), key=lambda growth: list(activations[growth.step]).index(growth.name)
    )
    parameters = sorted(
        _grown(gradients, "gradient"), key=lambda growth: -gradients[growth.step][growth.name] / growth.early
    )
    return tuple(sorted(modules + parameters, key=lambda growth: growth.step))


def _grown(by_step: _ByStep, quantity: Literal["activation", "gradient"]) -> Iterator[Growth]:
    histories = defaultdict[str, list[tuple[int, float]]](list)
    for step in sorted(by_step):
        for name, number in by_step[step].items():
            if 0 < number < math.inf:
                histories[name].append((step, number))
    for name, history in histories.items():
        numbers = [number for _, number in history]
        start = numbers[: max(1, len(numbers) // 4)]
        early = statistics.median_low(start)
        if numbers[-1] < GROWN * early or numbers[-1] < RISING * max(start):  # the second: it was always that noisy
            continue
        calm = max(index for index, number in enumerate(numbers) if number <= RISING * early)
        yield Growth(name, quantity, history[calm + 1][0], early, numbers[-1])
