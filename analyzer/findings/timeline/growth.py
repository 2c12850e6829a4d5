"""Which activations, weights and gradients left their early level, and when."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping

from analyzer.findings.timeline.answer import Growth, Quantity

GROWN = 10.0  # times the early level, at the end
RISING = 2.0  # times the early level, ever since the growth began
LARGE_WEIGHT = 1.0  # a bias starts at 0, so it grows tenfold in any healthy run

_ByStep = Mapping[int, Mapping[str, float]]


def find_growth(activations: _ByStep, weights: _ByStep, gradients: _ByStep) -> tuple[Growth, ...]:
    """Within a step, activations come in the order they were made, since each passes its growth on to the next."""
    modules = sorted(
        _grown(activations, "activation"), key=lambda growth: list(activations[growth.step]).index(growth.name)
    )
    first = [peak for peak in weights[min(weights)].values() if 0 < peak < math.inf] if weights else []
    large = _steepest_first(weights, "weight", floor=statistics.median_low(first or [0.0]))
    large = [growth for growth in large if growth.last > LARGE_WEIGHT]
    return tuple(sorted(modules + large + _steepest_first(gradients, "gradient"), key=lambda growth: growth.step))


def _steepest_first(by_step: _ByStep, quantity: Quantity, floor: float = 0.0) -> list[Growth]:
    return sorted(
        _grown(by_step, quantity, floor), key=lambda growth: -by_step[growth.step][growth.name] / growth.early
    )


def _grown(by_step: _ByStep, quantity: Quantity, floor: float = 0.0) -> Iterator[Growth]:
    """An early level below `floor` counts as that."""
    histories = defaultdict[str, list[tuple[int, float]]](list)
    for step in sorted(by_step):
        for name, number in by_step[step].items():
            if 0 < number < math.inf:
                histories[name].append((step, number))
    for name, history in histories.items():
        numbers = [number for _, number in history]
        start = numbers[: max(1, len(numbers) // 4)]
        early = statistics.median_low(start)
        level = max(early, floor)
        if numbers[-1] < GROWN * level or numbers[-1] < RISING * max(start):  # the second: it was always that noisy
            continue
        calm = max(index for index, number in enumerate(numbers) if number <= RISING * level)
        yield Growth(name, quantity, history[calm + 1][0], early, numbers[-1])
