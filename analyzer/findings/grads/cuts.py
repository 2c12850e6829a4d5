"""Where the forward pass cut the way from a tensor to the loss.

Data is followed by storage and version, which `detach`, `.data` and views keep. One sweep from the last op to the first
gives every piece of data its fate, so that a model with thousands of parameters costs no more than a model with one.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from analyzer.dataflow.autograd import autograd
from analyzer.dataflow.index import Data, data_of, dataflow, storage_of
from analyzer.reading.arrays import Array
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Op, Value
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_ROW, MarkFlag, OperandFlag, OpFlag, Phase, Role

_CARRIES = OperandFlag.READ | OperandFlag.WRITTEN


class How(IntEnum):
    """Where data takes several ways, the highest explains best why no gradient came back."""

    DEAD_END = 0
    LEFT_AS_NUMBER = 1
    LEFT_DETACHED = 2
    INTEGER = 3
    NO_GRAD = 4
    DETACHED = 5
    REWRAPPED_UNSEEN = 6
    REWRAPPED = 7
    CONNECTED = 8


@dataclass(frozen=True)
class Fate:
    how: How
    op: int = NO_ROW


@dataclass(frozen=True)
class _Flow:
    """A forward op that writes: which data it takes, whether autograd tracks each, and which it makes."""

    index: int
    grad_enabled: bool
    inputs: list[tuple[Data, bool]]
    outputs: list[tuple[Data, bool]]  # and whether its dtype can have a gradient


def forward_reads(step: Step, storage: int) -> tuple[Array, Array]:
    """The forward ops that read the storage or write it in place, and the data that each takes."""
    uses = dataflow(step).inputs(storage, _CARRIES)
    is_forward = step.column("ops", "phase")[uses.ops] == Phase.FORWARD
    return uses.ops[is_forward], uses.data[is_forward]


class Cuts:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._data: list[Data] = dataflow(step).data.tolist()
        self._flows: list[_Flow] = []
        self._tracked: set[Data] = set()  # read at least once as a tensor that requires grad
        self._detaches = defaultdict[Data, list[int]](list)
        self._literals: list[int] = []  # ops that bring in a tensor built outside torch
        self._read_forward_pass()
        self._roots = {
            data_of(mark.value) for mark in step.marks(Role.ROOT) if mark.value and not mark.flags & MarkFlag.NESTED
        }
        self._leaves = {self._data[leaf] for leaf in autograd(step).leaves.values()}

    def _read_forward_pass(self) -> None:
        step, texts = self._step, self._step.texts
        values, flags = (step.column("operands", name).tolist() for name in ("value", "flags"))
        floating = step.values_where(lambda layout: layout.dtype in FLOAT_LIMITS).tolist()
        operators, counts, op_flags = (step.column("ops", name).tolist() for name in ("operator", "inputs", "flags"))
        starts = step.operand_starts.tolist()
        carries, written, tracked = map(int, (_CARRIES, OperandFlag.WRITTEN, OperandFlag.REQUIRES_GRAD))
        for index in np.flatnonzero(step.column("ops", "phase") == Phase.FORWARD).tolist():
            operator = texts.operator(operators[index])
            middle = starts[index] + counts[index]
            taken = [(self._data[values[row]], flags[row]) for row in range(starts[index], middle)]
            made = [values[row] for row in range(middle, starts[index + 1]) if flags[row] & written]
            self._tracked.update(data for data, bits in taken if bits & tracked)
            if operator.key == "aten.detach":
                self._detaches[taken[0][0]] += [index] * bool(taken[0][1] & tracked)
            elif operator.key in ("aten.lift_fresh", "aten.lift_fresh_copy"):
                self._literals.append(index)
            inputs = [(data, bool(bits & tracked)) for data, bits in taken if bits & carries]
            outputs = [(self._data[value], floating[value]) for value in made]
            if inputs:
                self._flows.append(_Flow(index, bool(op_flags[index] & OpFlag.GRAD_ENABLED), inputs, outputs))

    def fate(self, value: Value) -> Fate | None:
        """What became of a tensor that requires grad, or None if nothing read it."""
        versions = self._versions_read.get(value.storage, ())
        return max((self._fates[data] for data in versions), key=lambda fate: fate.how, default=None)

    @cached_property
    def _versions_read(self) -> dict[int, list[Data]]:
        versions = defaultdict[int, list[Data]](list)
        for data in self._fates:
            versions[storage_of(data)].append(data)
        return versions

    @cached_property
    def _feeding_loss(self) -> set[Data]:
        feeding = set(self._roots)
        for flow in reversed(self._flows):
            if any(data in feeding for data, _ in flow.outputs):
                feeding.update(data for data, _ in flow.inputs)
        return feeding

    @cached_property
    def _fates(self) -> dict[Data, Fate]:
        fates = dict.fromkeys(self._roots, Fate(How.CONNECTED))
        # A custom Function runs without grad mode too, but its result requires grad again.
        revived: dict[Data, Fate] = {}

        def offer(table: dict[Data, Fate], data: Data, fate: Fate) -> None:
            if data not in table or fate.how > table[data].how:
                table[data] = fate

        for data in self._detaches:
            if (detach := self._own_detach(data, len(self._step))) is not None:
                offer(fates, data, Fate(How.LEFT_DETACHED, detach))
        for flow in reversed(self._flows):
            onward = self._onward(flow, fates, revived)
            for data, tracked in flow.inputs:
                if onward is not None and not flow.grad_enabled:
                    offer(revived, data, onward)
                offer(fates, data, self._fate_at(flow, data, tracked, onward))
        return fates

    def _onward(self, flow: _Flow, fates: dict[Data, Fate], revived: dict[Data, Fate]) -> Fate | None:
        """The fate of what the op makes, if autograd tracks that."""
        found = []
        for data, floating in flow.outputs:
            if data in self._leaves and flow.grad_enabled:
                found.append(self._new_leaf(data, flow.index))
            elif floating and (flow.grad_enabled or self._is_tracked_result(data)):
                found.append(fates.get(data) or self._end(How.DEAD_END, flow.index))
            elif not flow.grad_enabled and data in revived:
                found.append(revived[data])
            elif not floating and data in self._feeding_loss and flow.grad_enabled:
                found.append(Fate(How.INTEGER, flow.index))
        return max(found, key=lambda fate: fate.how, default=None)

    def _is_tracked_result(self, data: Data) -> bool:
        return data not in self._leaves and (data in self._tracked or data in self._roots)

    def _fate_at(self, flow: _Flow, data: Data, tracked: bool, onward: Fate | None) -> Fate:
        if not flow.outputs:
            is_item = self._step.op(flow.index).operator.facts.gives == "number"
            return self._end(How.LEFT_AS_NUMBER if is_item else How.DEAD_END, flow.index)
        feeds_loss = any(made in self._feeding_loss for made, _ in flow.outputs)
        if not tracked and (flow.grad_enabled or self._detaches.get(data)) and feeds_loss:
            detach = _or(self._own_detach(data, flow.index), self._last_detach(data, flow.index), flow.index)
            rewrapped = any(made in self._leaves for made, _ in flow.outputs)
            return Fate(How.REWRAPPED if rewrapped or self._is_constructor(flow, detach) else How.DETACHED, detach)
        if onward is not None and (tracked or not flow.grad_enabled):
            return onward
        return Fate(How.NO_GRAD if feeds_loss and not flow.grad_enabled else How.DEAD_END, flow.index)

    def _is_constructor(self, flow: _Flow, detach: int) -> bool:
        """`torch.tensor(x)` is a `detach` and then a `_to_copy`, which `.to()` would skip as it changes nothing."""
        if detach != flow.index - 1 or (op := self._step.op(flow.index)).operator.key != "aten.to_copy":
            return False
        return op.inputs[0].layout == op.outputs[0].layout

    def _last_detach(self, data: Data, before: int) -> int | None:
        return next((index for index in reversed(self._detaches.get(data, ())) if index < before), None)

    def _own_detach(self, data: Data, before: int) -> int | None:
        """The user's last `detach`. Autograd's own, to save a result, is on the line of the op that made it."""
        stacks, maker = self._step.op_stacks, dataflow(self._step).writer(data)
        is_forward = maker != NO_ROW and self._step.column("ops", "phase")[maker] == Phase.FORWARD
        made_on = stacks[maker] if is_forward else None
        detaches = reversed(self._detaches.get(data, ()))
        return next((index for index in detaches if index < before and stacks[index] != made_on), None)

    def _end(self, how: How, index: int) -> Fate:
        """`torch.tensor([a, b])` reads `a` with no op, so only its number shows where a dead end really went."""
        if self._literal_numbers:
            op = self._step.op(index)
            for number in (number for value in op.outputs or op.inputs for number in _telling_numbers(value)):
                if self._literal_numbers.get(number, NO_ROW) > index:
                    return Fate(How.REWRAPPED, self._literal_numbers[number])
        return Fate(how, index)

    @cached_property
    def _literal_numbers(self) -> dict[float, int]:
        built = ((index, value) for index in self._literals for value in self._step.op(index).outputs)
        feeding = ((index, value) for index, value in built if data_of(value) in self._feeding_loss)
        return {number: index for index, value in feeding for number in _telling_numbers(value)}

    def _new_leaf(self, data: Data, made_at: int) -> Fate:
        """`nn.Parameter(x)` runs no op, so a use of it stands in for its line."""
        if (detach := self._own_detach(data, len(self._step))) is not None:
            return Fate(How.REWRAPPED, detach)
        readers, taken = forward_reads(self._step, storage_of(data))
        return Fate(How.REWRAPPED_UNSEEN, max(readers[taken == data].tolist(), default=made_at))

    def detach_of(self, value: Value) -> Op | None:
        index = self._own_detach(data_of(value), len(self._step))
        return None if index is None else self._step.op(index)

    def cut_before(self, value: Value) -> Fate | None:
        """For a tensor that does not require grad: where the data that it was made from stopped requiring it."""
        return self._cuts_before.get(data_of(value)) or self._cut_of(data_of(value), len(self._step))

    def _cut_of(self, data: Data, before: int) -> Fate | None:
        detach = _or(self._own_detach(data, before), self._last_detach(data, before), NO_ROW)
        return None if detach == NO_ROW else Fate(How.DETACHED, detach)

    @cached_property
    def _cuts_before(self) -> dict[Data, Fate]:
        cuts: dict[Data, Fate] = {}
        for flow in self._flows:
            earlier = (cuts.get(data) or self._cut_of(data, flow.index) for data, tracked in flow.inputs if not tracked)
            inherited = next(filter(None, earlier), None)
            for made, floating in flow.outputs:
                if not any(tracked for _, tracked in flow.inputs):
                    cuts.update({made: inherited} if inherited else {})
                elif not flow.grad_enabled or not floating:
                    cuts[made] = Fate(How.INTEGER if flow.grad_enabled else How.NO_GRAD, flow.index)
        return cuts


def _telling_numbers(value: Value) -> list[float]:
    """Those of its known elements that are unlikely to turn up elsewhere by chance."""
    known = (value.summary.min, value.summary.max, *value.summary.samples) if value.summary else ()
    return [number for number in known if math.isfinite(number) and not (number * 16).is_integer()]


def _or(*indices: int | None) -> int:
    return next(index for index in indices if index is not None)
