"""The one definition of harm. docs/first-bad.md puts it into words."""

from collections.abc import Set
from enum import Enum
from typing import NamedTuple

from recorder.rules.standing import Origin, Standing
from recorder.tracefile.schema import Role

_LOWEST_LOSS_SCALE = 1e-4  # thirty skips in a row below GradScaler's default
_MOST_FRUITLESS_SKIPS = 30
LOSS = "loss"  # the name of a result that is returned alone, or under this key


def may_hold(role: Role, standing: Standing, *, is_trained: bool) -> bool:
    """Whether a parameter, optimizer state, a buffer or a returned tensor may well hold this on purpose."""
    if standing.origin is Origin.LITERAL:
        return not standing.is_nan or role is not Role.PARAMETER
    if standing.origin is Origin.LOADED:
        return role is not Role.STATE and not (standing.is_nan and role is Role.PARAMETER and is_trained)
    if standing.origin is Origin.EXACT:
        return role is Role.RESULT or (role is not Role.STATE and not standing.in_model)
    if standing.origin is Origin.SCALED:
        return role in (Role.BUFFER, Role.RESULT)
    return standing.origin is Origin.EXPECTED


def must_be_finite(role: Role, numel: int) -> bool:
    """A gradient or a single loss has no place for a mask. `may_hold` decides for everything else."""
    return role is Role.GRADIENT or (role in (Role.ROOT, Role.RESULT) and numel == 1)


def result_may_be_loss(name: str, *, ran_backward: bool) -> bool:
    """Beside a loss that was trained on, what a step returns is only read, as if it were printed.

    Of several results with no backward pass, one is a loss if reading it is harm.
    """
    return name == LOSS or not ran_backward


def scaler_is_stuck(scale: float, fruitless_skips: float = 0) -> bool:
    """Whether a scaler that has just skipped an update is past recovering, whatever the cause.

    A framework's scale has a floor, so what counts there is the skips in a row that did not lower it.
    """
    return scale < _LOWEST_LOSS_SCALE or fruitless_skips >= _MOST_FRUITLESS_SKIPS


def lower_scale_is_left(scale: float) -> bool:
    """Whether an overflow that made a scaler skip all updates so far may yet be cured."""
    return scale > 1


class How(str, Enum):
    """How a program met an inf or a nan."""

    REFUSED = "refused"  # an op raised on it
    RAISED = "raised"  # a check, or NumPy
    CAUGHT = "caught"  # a check raised, and the program went on
    EXITED = "exited"
    TESTED = "tested"  # the answer of `isnan` or the like reached Python
    COMPARED = "compared"
    DECIDED = "decided"  # by `argmax`, sampling or the like
    CAST = "cast"  # to integers
    READ = "read"  # into Python or NumPy
    PRINTED = "printed"
    SAVED = "saved"
    RETURNED = "returned"
    LEFT = "left"  # in a variable, at the end of a notebook's cell


ENDINGS = (How.REFUSED, How.RAISED, How.CAUGHT, How.EXITED)
CHECKS = (How.TESTED, How.COMPARED)
CHOICES = (How.DECIDED, How.CAST)


class Graph(str, Enum):
    """What became of the autograd graph that computed a value."""

    NONE = "none"
    TRAINED = "trained"  # a backward pass went through its forward pass
    DROPPED = "dropped"


class Meeting(NamedTuple):
    how: How
    is_single: bool
    graph: Graph
    is_gradient: bool = False
    was_absorbed: bool = False  # an op made finite numbers of it, as `nan_to_num` does


def could_cause_exception(standing: Standing) -> bool:
    """Whether an exception over it is harm. One over a mask that the program wrote is its own affair."""
    is_mask = standing.origin is Origin.LITERAL and not (standing.is_nan or standing.in_loss)
    return not is_mask and standing.origin is not Origin.EXPECTED


def harm_in(meeting: Meeting, standing: Standing) -> str | None:
    """The role of the harm in a meeting, or None. `on_bad` acts on none of these."""
    how, origin = meeting.how, standing.origin
    if how in ENDINGS:
        return "exception" if could_cause_exception(standing) else None
    if origin in (Origin.EXPECTED, Origin.SCALED):
        return None
    if _is_untrained_loss(meeting, standing):
        return "loss"
    if standing.is_intended:
        return None
    if how in CHOICES:
        return "output" if standing.in_model or standing.is_fault else None
    if not standing.in_model or origin is Origin.STATISTIC:
        return None
    if meeting.is_gradient:
        return None if meeting.was_absorbed else "gradient"
    is_handled = how in (*CHECKS, How.LEFT) and (meeting.was_absorbed or meeting.graph is Graph.TRAINED)
    return None if is_handled else "output"


def is_doubtful(origins: Set[Origin], beside: Set[Origin]) -> bool:
    """Whether harm rests on unwritten memory alone, while what lies `beside` it would explain the value too.

    Padding from `empty` is cut off again, which is not seen by following whole tensors.
    """
    return origins == {Origin.UNWRITTEN} and bool(beside)


def is_noticed(meeting: Meeting, standing: Standing) -> bool:
    """Of what is no harm, whether the program has seen it, so that a clean answer must show it."""
    if meeting.how is How.COMPARED or meeting.how in ENDINGS:
        return False
    if meeting.how in (How.TESTED, How.LEFT, *CHOICES):
        return not (standing.is_intended or meeting.was_absorbed)
    return True


def _is_untrained_loss(meeting: Meeting, standing: Standing) -> bool:
    if not meeting.is_single or meeting.is_gradient or meeting.graph is Graph.TRAINED:
        return False
    is_fault = standing.is_fault or meeting.how is How.TESTED
    return standing.in_loss or (meeting.graph is Graph.DROPPED and standing.in_model and is_fault)
