"""The calls since the last check, with all that it takes to make them again. It keeps no tensor that they made."""

import math
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from recorder.internals.generators import Restore
from recorder.internals.tensors import is_trained_leaf, memory_of, node_of
from recorder.loop.listener import LoadedBatch
from recorder.taping.conditions import Conditions
from recorder.taping.models import Attributes, Model
from recorder.taping.places import Place
from recorder.taping.undo import UndoLog
from recorder.watching.measuring import Reading


class Slot:
    """Stands for a tensor that a taped call made. A replay makes its twin."""

    __slots__ = ("has_graph", "is_checked", "memory", "place", "tensor")

    def __init__(self, tensor: torch.Tensor, place: Place, is_checked: bool) -> None:
        self.tensor = weakref.ref(tensor)
        self.memory = None if (memory := memory_of(tensor)) is None else weakref.ref(memory)
        self.place = place
        self.has_graph = node_of(tensor) is not None
        self.is_checked = is_checked  # if it outlives the tape


@dataclass(eq=False, slots=True)
class Box:
    """What more is kept of a call whose inside is not taped."""

    first_node: int  # the numbers of the autograd nodes that it made
    end_node: float = float("inf")
    attributes: list[Attributes] = field(default_factory=list)
    lent: list[dict[str, Any]] = field(default_factory=list)  # parameters that were replaced for this call alone
    leaks: dict[tuple[int, int], Slot] = field(default_factory=dict)  # left by a hook or an attribute: node and output


@dataclass(eq=False, slots=True)
class Entry:
    func: Callable[..., Any]
    place: Place
    owner: object
    conditions: Conditions
    args: Any = ()
    kwargs: Any = None
    reads: list[Slot] = field(default_factory=list)
    batches: list[LoadedBatch] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    generators: Sequence[Restore] = ()
    box: Box | None = None
    is_models: bool = False  # its results depend on weights
    runs_backward: bool = False
    has_raised: bool = False


class Why(Enum):
    """A probe is taken."""

    LOSS = auto()
    ROOT = auto()  # of a backward pass, with more than one element
    MET = auto()  # the program has read it, tested it or chosen from it
    RESULT = auto()  # of a box, only to compare a replay with
    STORED = auto()  # in a module, or written in place
    LOST = auto()  # written in place by a call that a replay leaves out
    SURVIVOR = auto()


@dataclass(eq=False, slots=True)
class Probe:
    """A tensor's number, or its norm, at one position of the tape."""

    why: Why
    where: Place | str  # or the name of what is stored
    position: int
    reading: Reading
    item: Any = None  # the packed tensor; None for a loss, which a replay finds as the live run did
    is_trained: bool = False
    tensor: "weakref.ref[torch.Tensor] | None" = None  # of what outlives the tape
    number: float = 0.0  # once the reading has been collected

    @property
    def clue(self) -> tuple[object, ...]:
        """Equal for the same kind of non-finite number at the same place."""
        return self.why, self.where, math.isnan(self.number)


@dataclass
class Gradients:
    position: int
    leaves: list[torch.Tensor]
    readings: list[Reading]


class Tape:
    def __init__(self, budget: int, from_models: Container[int]) -> None:
        self.from_models = from_models  # the ids of all live memories whose elements depend on weights
        self.entries: list[Entry] = []
        self.probes: list[Probe] = []
        self.gradients: Gradients | None = None
        self.clips: list[tuple[list[torch.Tensor], float, Probe]] = []  # of these gradients, to this norm, from that
        self.undo = UndoLog(budget)
        self.slots: dict[int, Slot] = {}  # by the tensor's id
        self.outside: dict[int, torch.Tensor] = {}  # likewise: what the calls read that no call on the tape made
        self.outside_memories: set[int] = set()
        self.held_bytes = 0  # of those outside tensors that may be alive only for the tape's sake
        self.written: dict[int, tuple[torch.Tensor, Place, bool]] = {}  # and whether a replay repeats the write
        self.models: dict[int, Model] = {}
        self.earlier: Tape | None = None  # whose graphs a backward pass on this one may go through
        self.has_work = self.has_graph = self.has_backward = self.awaits_backward = False
        self.is_continuation = False  # of one that had reached its bound
        self.replays_graph = False  # of CUDA's
        self.evaluations = 0

    @property
    def talks_to_ranks(self) -> bool:
        return any(model.talks_to_ranks for model in self.models.values())

    def end_of_backward(self) -> float:
        """The position after which a probe may be of the gradients."""
        return max((place for place, entry in enumerate(self.entries) if entry.runs_backward), default=float("inf"))

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        slot = self.slots.get(id(tensor))
        if slot is None or slot.tensor() is not tensor:
            return None
        return slot if slot.memory is None or slot.memory() is memory_of(tensor) else None  # no mode sees `set_`

    def is_outside(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is older than the tape, as that of a view of an outside tensor is too."""
        slot = self.slot_of(tensor)
        return slot is None or (slot.memory is not None and id(slot.memory()) in self.outside_memories)

    def note_trained_places(self, roots: Sequence[Any]) -> None:
        """Call before a backward pass. The rules tell a loss from a metric by the lines that are trained."""
        needed = {self.slot_of(root) for root in roots if isinstance(root, torch.Tensor)} - {None}
        for entry in reversed(self.entries):
            if not needed:
                break
            if not needed.isdisjoint(entry.outputs):
                entry.place.is_trained = True
                needed.difference_update(entry.outputs)
                needed.update(slot for slot in entry.reads if slot.has_graph)

    def leaves(self) -> list[torch.Tensor]:
        """All that a backward pass may have given a gradient."""
        found = [*(leaf for model in self.models.values() for leaf in model.parameters), *self.outside.values()]
        return list({id(each): each for each in found if is_trained_leaf(each)}.values())
