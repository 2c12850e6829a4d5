"""The kinds of fact that `ops.py` states about an op. An op with no entry has the defaults."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Literal, NamedTuple

Kernel = Literal["adam", "ctc", "determinant", "histogram", "pivot", "triangular", "variance", "weight_norm"]


class Cause(NamedTuple):
    slug: str
    explanation: str
    remedy: str | None = None
    zero: str | None = None  # the argument whose zero did it
    huge: bool = False  # whether the size of its operands did it


class Fails(NamedTuple):
    """A cause that holds where a pointwise op's numbers pass a test. Its explanation may show them: `{0}`, `{op}`."""

    arguments: str  # the names of those that the test takes
    test: Callable[..., object]
    cause: Cause


class Growth(Enum):
    """How an in-place op can turn finite operands into inf or nan."""

    NEVER = auto()
    PRODUCT = auto()  # only through huge operands
    QUOTIENT = auto()  # or through a tiny last operand
    ANY = auto()


class Facts(NamedTuple):
    # What it does with memory, where its schema and tags do not say.
    allocates: bool = False  # leaves its result unwritten
    reads_shape: bool = False  # and no elements
    overwrites_self: bool = False
    scatters: bool = False  # writes its last operand into `self` by index, and leaves the rest as it was
    updates_statistics: bool = False  # `running_mean` and `running_var`
    is_view: bool = False
    view: Literal["alias", "reshape", "permute", "other", None] = None  # for one that may keep all the elements
    pointwise: bool = False  # each element of the result depends only on the same element of each operand
    runs_alone: bool = False  # its kernel calls no other op
    scratch: tuple[int, ...] = ()  # the results that hold unwritten memory, and so differ between equal runs
    work_space: bool = False  # the results after the first serve its backward, and may hold inf by design
    ignores: tuple[str, ...] = ()  # the arguments whose infs are by design, and whose nans another argument shares
    activations: int | None = None  # how many of its results count as such, if not all
    collective: bool = False
    role: Literal["send", "receive", "batch", "reduce", "broadcast", "wait", None] = None  # among ranks
    shares: Literal["whole", "gathered", "scattered", None] = None  # how equal parts, one for each rank, are laid out
    combines: bool = False  # the elements of several ranks into one
    replayable: bool = False
    looks_up: bool = False  # its floats become addresses, and its kernel may crash on one that is rounded otherwise

    # What it computes.
    moves: bool = False  # picks or rearranges elements
    copies: bool = False  # perhaps into another dtype
    fills_new: bool = False
    lifts: bool = False  # brings in Python or NumPy data
    gives: Literal["number", "truth", None] = None  # to Python
    compares: bool = False  # by size
    decides: bool = False  # its integer or sampled result chooses for the program, as a pooling's indices do not
    refuses: bool = False  # may raise over the numbers it is given, not only over shapes, dtypes or indices
    checks_indices: bool = False  # on a device by an assertion, which ends its context
    symbol: str | None = None
    adds: bool = False
    multiplies: bool = False
    ratio: bool = False
    is_power: bool = False  # `self` to the power of `exponent`
    logarithm: bool = False
    decibels: bool = False
    sums: bool = False
    averages: bool = False
    spread: bool = False
    along_dim: bool = False  # mixes only the elements along `dim`
    matmul: bool = False
    has_addend: bool = False  # `self` is added to the product
    softmax: bool = False
    attends: bool = False
    is_loss: bool = False
    elementwise_loss: bool = False  # when it is not reduced
    distance: bool = False  # a loss on `self - target`
    picks_targets: bool = False

    # How it makes an inf or a nan.
    fails: tuple[Fails, ...] = ()  # of a pointwise op; the first that holds is the cause
    divides: tuple[str | None, str] | None = None  # the arguments above and below the line; None stands for 1
    kernel: Kernel | None = None  # see `first_bad`
    solves: str | None = None  # the argument that holds the matrix, or its factors
    no_pole: bool = False  # from finite operands that pass no test in `fails`, it gives an inf only by overflowing
    adds_row: bool = False  # so that infs of both signs give nan
    growth: Growth = Growth.ANY
    overflow_remedy: str | None = None
    log_form: str | None = None  # what gives the log of its result, where that underflows
    complement_form: str | None = None  # what gives 1 less its result, where that rounds to 1

    # What it does to an inf, a nan or a mask that it reads.
    keeps_non_finite: bool = False
    keeps_sign: bool = False
    mixes_in: bool = False  # even where its result is no smaller than its operands
    picks: bool = False  # gives an inf only when there is nothing else to pick
    mends: bool = False
    branches: bool = False  # gives one operand or a bound, element by element
    mask: Literal["applies", "scales", "skips", None] = None  # "skips" takes the largest, and so passes over a mask
    in_log_space: bool = False  # takes -inf for a probability of 0

    # Where a zero in its result comes from.
    keeps_zero: bool = False
    sums_zeros: bool = False  # zero only from zeros, unless signs cancel
    underflows: bool = False
    never_zero: bool = False  # but by underflow
    epsilon: tuple[str, ...] = ()  # the arguments that may keep its result from 0
    keeps_epsilon: bool = False
    measures_length: bool = False
    has_roots: bool = False  # a function of one number that is 0 at ordinary arguments

    # How it passes on the rounding errors by which two runs differ.
    duplicates: bool = False  # the same numbers, perhaps in another dtype, memory format or device
    exact: bool = False  # adds no rounding
    commutes: bool = False
    cancels: bool = False  # adds terms, so its result can be far smaller than the error that they carry
    reduces: bool = False
    jumps: bool = False  # the least change of an input can flip an element of the result
    steep: bool = False  # near some inputs it magnifies an error without bound
    exponential: bool = False  # turns the absolute error of an input into a relative one
    invariant: bool = False  # its result ignores a shift or a scale of the input, or what a mask holds
    tf32: bool = False  # where that is allowed
