"""One op, from just before it runs until its row is written."""

from typing import Any

import torch

from recorder.capture.ledger.arguments import Form
from recorder.capture.ledger.storages import Value
from recorder.internals.operators import Operator
from recorder.stacks.sites import Site
from recorder.stats import Elements
from recorder.tracefile.schema import OperandFlag


class Call:
    __slots__ = (
        "args",
        "counter",
        "form",
        "generator_state",
        "index",
        "inputs",
        "kwargs",
        "lanes",
        "module_id",
        "operator",
        "originals",
        "outputs",
        "results",
        "scalars",
        "site",
        "tensors",
    )

    operator: Operator
    form: Form
    site: Site
    module_id: int
    counter: int  # of autograd nodes
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    scalars: list[float]
    inputs: list[Value]
    originals: dict[int, Elements] | None  # copies of the inputs that it overwrites, by position
    generator_state: bytes | None
    # Known once it has run:
    index: int
    results: list[torch.Tensor]
    outputs: list[Value]
    lanes: list[int | None]  # for each output of a foreach op, its place in the lists

    def read_positions(self, output: int) -> list[int]:
        """The inputs whose elements went into an output."""
        lane = self.lanes[output] if self.operator.is_foreach else None
        return [
            place
            for place, (access, own_lane) in enumerate(zip(self.form.access, self.form.lanes, strict=True))
            if access & OperandFlag.READ and (lane is None or own_lane in (None, lane))
        ]

    def operand(self, place: int) -> torch.Tensor | None:
        """An input as it was before the op, or None if that is lost."""
        if self.originals and place in self.originals:
            return self.originals[place].tensor()
        return None if place in self.overwritten_places() else self.tensors[place]

    def overwritten_places(self) -> set[int]:
        """Of the inputs that it writes, and those that share memory with one."""
        targets: dict[object, list[Value]] = {}
        for place in self.form.written:
            targets.setdefault(self.inputs[place].storage(), []).append(self.inputs[place])
        places = set(self.form.written)
        for place, value in enumerate(self.inputs):
            if place not in places and any(map(value.overlaps, targets.get(value.storage(), ()))):
                places.add(place)
        return places
