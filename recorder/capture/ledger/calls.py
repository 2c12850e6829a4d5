"""One op, from just before it runs until its row is written."""

from typing import Any

import torch

from recorder.capture.ledger.arguments import Form
from recorder.capture.ledger.storages import Value
from recorder.internals.operators import Operator
from recorder.stacks.sites import Site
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
    originals: dict[int, torch.Tensor] | None  # copies of the inputs that it overwrites, by position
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
            return self.originals[place]
        return None if self.is_overwritten(place) else self.tensors[place]

    def is_overwritten(self, place: int) -> bool:
        value = self.inputs[place]
        return any(
            other.storage() is value.storage()
            and other.offset < value.offset + value.layout.span
            and value.offset < other.offset + other.layout.span
            for other in (self.inputs[written] for written in self.form.written)
        )
