"""What is known of an inf or a nan from its past, and how each op that it passes changes that."""

from enum import Enum
from typing import NamedTuple

from recorder.rules.facts import Facts


class Origin(str, Enum):
    EXPECTED = "expected"  # born inside `recorder.expected()`
    LITERAL = "literal"  # a Python number
    EXACT = "exact"  # an inf that may be a mask: log 0, a -inf from outside, or the sum of two finite masks
    LOADED = "loaded"  # from outside, and at most copied
    INPUT = "input"  # from outside, and computed with
    STATISTIC = "statistic"  # a figure about nothing, such as the IoU of an absent class
    SCALED = "scaled"  # born among gradients that a scaler has multiplied
    UNWRITTEN = "unwritten"  # left in memory from `empty`
    FAULT = "fault"


DATA = frozenset({Origin.LITERAL, Origin.LOADED, Origin.INPUT})  # given to the run, and not made by its arithmetic


class Standing(NamedTuple):
    origin: Origin
    is_nan: bool
    in_model: bool = False  # it has become one of the values that a model computes
    in_loss: bool = False

    @property
    def is_intended(self) -> bool:
        """Whether the blame for what comes of it lies with a later op."""
        return self.origin is Origin.EXPECTED or (not self.is_nan and self.origin in (Origin.LITERAL, Origin.EXACT))

    @property
    def is_fault(self) -> bool:
        return self.origin in (Origin.FAULT, Origin.UNWRITTEN)


class Act(NamedTuple):
    """One op, as it bears on one of its results."""

    facts: Facts
    is_pointwise: bool
    only_moves: bool
    numel: int
    long_dims: int  # how many dims of the result are longer than 1
    narrowest: int  # the fewest elements in any operand
    is_models: bool  # the result depends on weights
    applies_weights: bool  # it reads a weight, or is a product or the like with other values of a model
    divides_by_models: bool
    adds_masks: bool
    in_module: bool
    on_trained_line: bool  # a backward pass has gone through its line
    is_expected: bool
    is_scaled: bool
    takes_nan: bool  # as a Python number
    takes_inf: bool
    spells_nan: bool  # its line has one as a constant


def from_outside(*, is_nan: bool, is_negative: bool) -> Standing:
    return Standing(Origin.EXACT if is_negative and not is_nan else Origin.LOADED, is_nan)


def from_python(*, is_nan: bool, is_constant: bool, is_padding: bool) -> Standing:
    """Of a Python number. A nan in a variable may have been computed, unless it only pads or starts a tensor."""
    return Standing(Origin.INPUT if is_nan and not (is_constant or is_padding) else Origin.LITERAL, is_nan)


def born(act: Act, *, is_nan: bool) -> Standing:
    origin = _origin(act, is_nan)
    return passed(Standing(origin, is_nan, in_model=act.is_models and origin is Origin.FAULT), act, numel=act.numel)


def passed(standing: Standing, act: Act, numel: int) -> Standing:
    """The standing in an op's result of what was in an operand of `numel` elements."""
    origin, mixes = standing.origin, not (act.is_pointwise or act.only_moves)
    if origin is Origin.LOADED and (not act.facts.copies if standing.is_nan else mixes):
        origin = Origin.INPUT
    spreads = origin is Origin.STATISTIC and _spreads(act, numel)
    is_summed = origin is Origin.EXACT and act.is_models and (act.facts.sums or act.facts.is_loss)
    origin = Origin.FAULT if spreads or is_summed else origin
    # A missing label that is subtracted from a prediction is still only a missing label.
    enters_model = act.is_models and not act.only_moves and (mixes or act.applies_weights or origin not in DATA)
    is_term = act.on_trained_line and (act.numel == 1 or origin is Origin.STATISTIC)
    enters_loss = act.is_models and (is_term or act.facts.is_loss)
    return Standing(origin, standing.is_nan, standing.in_model or enters_model, standing.in_loss or enters_loss)


def _spreads(act: Act, numel: int) -> bool:
    """A figure that is applied to other values is no longer a mere figure."""
    return not act.only_moves and act.numel > 1 and (act.numel > numel or act.applies_weights)


def _origin(act: Act, is_nan: bool) -> Origin:
    if act.is_expected:
        return Origin.EXPECTED
    if act.takes_nan if is_nan else act.takes_inf:
        is_padding = act.only_moves or act.facts.fills_new
        return from_python(is_nan=is_nan, is_constant=act.spells_nan, is_padding=is_padding).origin
    if act.is_scaled:
        return Origin.SCALED
    if _is_statistic(act, is_nan):
        return Origin.STATISTIC
    return Origin.EXACT if not is_nan and (act.facts.logarithm or act.adds_masks) else Origin.FAULT


def _is_statistic(act: Act, is_nan: bool) -> bool:
    if act.narrowest == 0 or (act.facts.spread and is_nan):
        return True
    divides = act.facts.ratio
    if act.numel == 1:  # also a PSNR, or a perplexity or a gradient's norm that overflows
        return divides or not (is_nan or act.in_module)
    if act.long_dims > 1 or act.in_module or act.narrowest < act.numel:
        return False
    # One figure for each class or sample: a ratio to a count, or decibels.
    return (divides and not (is_nan and act.divides_by_models)) or (act.facts.decibels and not is_nan)
