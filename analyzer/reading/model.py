"""What a trace holds, as plain frozen objects."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from recorder.rules.facts import Facts
from recorder.rules.ops import facts_of, key_of
from recorder.tracefile.schema import Kind, MarkFlag, OperandFlag, OpFlag, Role, ValueFlag

PhaseName = Literal["forward", "backward", "optimizer", "input"]
NO_KIND = Kind(0)
KIND_NAMES = {Kind.NAN: "nan", Kind.POS_INF: "inf", Kind.NEG_INF: "-inf"}


def kind_of(number: float) -> Kind:
    if math.isnan(number):
        return Kind.NAN
    if math.isinf(number):
        return Kind.POS_INF if number > 0 else Kind.NEG_INF
    return NO_KIND


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str
    origin: str = "user"  # or "library", "torch", "stdlib"
    cell: int | None = None  # the count in a notebook's `In [7]`; `file` is then a made-up name


def own_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of the user's code; failing that, the innermost outside torch."""
    for origins in (("user",), ("library",), ("stdlib", "torch")):
        for frame in reversed(stack):
            if frame.origin in origins:
                return frame
    return None


def only_passes_on(frame: Frame) -> bool:
    """Whether it is torch's Python side of an operator, such as `**`, that its caller's line shows."""
    return frame.file.replace("\\", "/").endswith("/torch/_tensor.py")


def library_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of a library that `own_frame` called; failing that, the innermost of torch."""
    location = own_frame(stack)
    inner = stack[len(stack) - stack[::-1].index(location) :] if location else ()
    frames = (frame for origin in ("library", "torch") for frame in reversed(inner) if frame.origin == origin)
    frame = next(frames, None)
    return None if frame and only_passes_on(frame) else frame


@dataclass(frozen=True)
class Layout:
    dtype: str  # without "torch."
    device: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for sparse, nested and other tensors with no plain storage
    itemsize: int
    kind: str = "dense"
    conj: bool = False
    neg: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Summary:
    """`min`, `max`, `mean` and `rms` are over the finite elements, and nan if there are none."""

    nan: int
    pos_inf: int
    neg_inf: int
    zero: int
    min: float
    max: float
    mean: float
    rms: float
    fingerprint: int
    projections: tuple[float, ...]
    samples: tuple[float, ...]

    def count(self, kind: Kind) -> int:
        return {Kind.NAN: self.nan, Kind.POS_INF: self.pos_inf, Kind.NEG_INF: self.neg_inf}[kind]

    @property
    def kinds(self) -> Kind:
        return Kind(bool(self.nan) | bool(self.pos_inf) << 1 | bool(self.neg_inf) << 2)

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return 0.0 if math.isnan(self.min) else max(abs(self.min), abs(self.max))


@dataclass(frozen=True)
class Value:
    """One view of one version of a storage. Aliases with the same geometry, such as `detach`, are the same value."""

    step: int
    index: int
    name: str | None
    storage: int
    version: int
    offset: int
    layout: Layout
    flags: ValueFlag
    summary: Summary | None = field(compare=False)  # None is "not measured"
    ordered: bool  # False when the fingerprint, projections and samples are those of the value before a transpose

    @property
    def id(self) -> str:
        return f"{self.step}:v{self.index}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def kinds(self) -> Kind:
        return self.summary.kinds if self.summary else NO_KIND


@dataclass(frozen=True)
class Operator:
    name: str  # "aten.div.Tensor"
    traits: frozenset[str]  # of "view", "pointwise", "random", "allocates", "writes", "moves", "collective"

    @property
    def short_name(self) -> str:
        """`aten.div`: without the overload."""
        return ".".join(self.name.split(".")[:2])

    @property
    def family(self) -> str:
        """`div`, for `aten.div_.Tensor` and `aten._foreach_div.List` too."""
        return self.key.rpartition(".")[2]

    @cached_property
    def key(self) -> str:
        """`aten.div`: the family with its namespace, by which the op table knows it."""
        return key_of(self.name)

    @cached_property
    def facts(self) -> Facts:
        return facts_of(self.key)


@dataclass(frozen=True)
class TensorArgument:
    """Stands for `op.inputs[position]` among an op's arguments."""

    position: int


@dataclass(frozen=True)
class TorchArgument:
    """An argument that is a torch object: `kind` is "dtype", "device", "layout", "memory_format" or "opaque"."""

    kind: str
    name: str


@dataclass(frozen=True)
class Op:
    step: int
    index: int
    rank: int
    operator: Operator
    phase: PhaseName
    module: str | None
    node: str | None  # the name of the autograd node that ran it
    node_index: int | None
    stack: tuple[Frame, ...] = field(repr=False)  # outermost first; for a backward op, that of its forward op
    arguments: dict[str, Any] = field(repr=False, compare=False)  # by the schema's names, defaults included
    inputs: tuple[Value, ...] = field(repr=False)
    outputs: tuple[Value, ...] = field(repr=False)  # what it returned, then what else it wrote in place
    input_flags: tuple[OperandFlag, ...] = field(repr=False)
    output_flags: tuple[OperandFlag, ...] = field(repr=False)
    flags: OpFlag = field(repr=False)

    @property
    def id(self) -> str:
        """`STEP:INDEX`, which is the same when the run is repeated."""
        return f"{self.step}:{self.index}"

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def location(self) -> Frame | None:
        return own_frame(self.stack)

    @property
    def is_rerun(self) -> bool:
        """Whether it is from a compiled region's graph that was run again, and so no part of the run itself."""
        return OpFlag.RERUN in self.flags

    @property
    def library_location(self) -> Frame | None:
        """The line inside a library that ran the op, if the user's own line only called that library."""
        return library_frame(self.stack)


@dataclass(frozen=True)
class Node:
    """An autograd node. `edges`, `received` and `emitted` are keyed by slot."""

    step: int
    index: int
    name: str
    sequence: int
    forward_op: tuple[int, int] | None  # step and index
    stack: tuple[Frame, ...] = field(repr=False)
    module: str | None
    leaf: Value | None
    edges: dict[int, tuple[int, int]] = field(repr=False, compare=False)  # to a node's index and its input slot
    received: dict[int, Value] = field(repr=False, compare=False)
    emitted: dict[int, Value] = field(repr=False, compare=False)

    @property
    def location(self) -> Frame | None:
        return own_frame(self.stack)


@dataclass(frozen=True)
class Mark:
    """A value seen in a role, after `position` ops of its step."""

    step: int
    position: int
    role: Role
    name: str
    value: Value | None  # None for a gradient that is None
    optimizer: str | None
    flags: MarkFlag
