"""Writes entries and probes on the running tape, and exchanges it for a new one."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from recorder.capture.gate import Gate
from recorder.capture.ledger.graph import node_counter
from recorder.internals.generators import keep_global_generators_quickly
from recorder.internals.private import Unobserved
from recorder.internals.tensors import is_trained_leaf, memory_of
from recorder.loop.listener import LoadedBatch
from recorder.taping.conditions import present_conditions
from recorder.taping.models import Attributes, Model, changeable_in
from recorder.taping.packing import Batches, Packer, Refilled, tensors_in
from recorder.taping.places import Place
from recorder.taping.tape import Box, Entry, Probe, Slot, Tape, Why
from recorder.watching import measuring

_MAX_ITEMS_OF_AN_ATTRIBUTE = 256  # a longer list is a log, and copying it at every call would be quadratic
_MAX_COMPARED_ELEMENTS = 1 << 20
_MAX_BATCH_TENSORS = 4096


def has_numbers(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def start_reading(tensor: torch.Tensor) -> measuring.Reading:
    with Unobserved():
        return measuring.start_number(tensor) if tensor.numel() == 1 else measuring.start_norms([tensor])[0]


def _pack_attributes(table: dict[str, Any], packer: Packer) -> Attributes:
    keys = [
        key
        for key in changeable_in(table)
        if type(table[key]) not in (list, dict) or len(table[key]) <= _MAX_ITEMS_OF_AN_ATTRIBUTE
    ]
    return Attributes(table, {**table, **{key: packer.pack(table[key]) for key in keys}}, keys)


class Reel:
    """Call with torch functions disabled."""

    def __init__(self, gate: Gate, budget: int, meet_model: Callable[[Module], None]) -> None:
        self._gate, self._budget, self._meet_model = gate, budget, meet_model
        self._from_models: dict[int, object] = {}
        self.tape = Tape(budget, self._from_models)
        self._batches: Batches = {}
        self._known: set[int] = set()
        self._refilled: Refilled = {}
        self._models: dict[int, Model] = {}  # of the tape before

    def cut(self) -> Tape:
        ended, self.tape = self.tape, Tape(self._budget, self._from_models)
        self.tape.earlier = ended if ended.has_graph else None
        self._known, self._models, self._refilled = set(ended.outside), ended.models or self._models, {}
        return ended

    def expect_refills(self) -> None:
        """Memory that NumPy may write is copied again when it is next read."""
        self._refilled.clear()

    @property
    def has_models(self) -> bool:
        return bool(self._models or self.tape.models)

    def let_go(self) -> None:
        """Of all that could keep a model alive."""
        self.tape.earlier, self._models = None, {}

    def begin(
        self, func: Callable[..., Any], args: Any, kwargs: Any, place: Place, frame: FrameType
    ) -> tuple[Entry, Packer]:
        entry = Entry(func, place, place.owner_in(frame), present_conditions(self._gate.expected_depth))
        packer = Packer(self.tape, entry, self._batches, self._known, self._refilled)
        entry.args, entry.kwargs = packer.pack(args), packer.pack(kwargs) if kwargs else {}
        return entry, packer

    def add(self, entry: Entry, packer: Packer) -> None:
        made = self._from_models
        entry.is_models |= any(each.requires_grad or id(memory_of(each)) in made for each in packer.tensors)
        self.tape.entries.append(entry)

    def add_outputs(self, entry: Entry, outputs: list[torch.Tensor], *, are_checked: bool = True) -> None:
        tape = self.tape
        for tensor in outputs:
            entry.outputs.append(slot := Slot(tensor, entry.place, are_checked))
            tape.slots[id(tensor)] = slot
            if slot.has_graph:
                tape.has_graph = True
            elif is_trained_leaf(tensor):  # an optimizer may hold it, so later calls must get it and not a twin
                del tape.slots[id(tensor)]
            elif entry.is_models and has_numbers(tensor):
                self._note_as_models(tensor)

    def _note_as_models(self, tensor: torch.Tensor) -> None:
        if (memory := memory_of(tensor)) is not None and id(memory) not in self._from_models:
            self._from_models[id(memory)] = weakref.ref(memory, partial(self._from_models.pop, id(memory)))

    def release(self, tensors: Sequence[torch.Tensor]) -> None:
        """Later calls take them as from outside."""
        for tensor in tensors:
            self.tape.slots.pop(id(tensor), None)

    def open_box(self, entry: Entry, packer: Packer, roots: Sequence[Module]) -> None:
        tape, entry.box = self.tape, Box(0)
        for model in map(self._model_of, roots):
            entry.box.lent += model.lent
            entry.box.attributes += model.calm
            entry.box.attributes += [_pack_attributes(table, packer) for table in model.restless]
            packer.pack(model.scripted_buffers)
        tape.undo.keep([each for each in packer.tensors if not each.requires_grad and tape.is_outside(each)])
        entry.generators = keep_global_generators_quickly()
        if roots:
            tape.has_work = entry.is_models = True
            tape.awaits_backward |= entry.conditions.has_grad
            tape.evaluations += not entry.conditions.has_grad
        entry.box.first_node = node_counter()

    def close_box(self, entry: Entry, result: object) -> None:
        if entry.box is None or entry not in self.tape.entries[-1:]:  # it held an update, and so a check
            return
        entry.box.end_node = node_counter()
        self.tape.has_graph |= entry.box.end_node > entry.box.first_node
        self.add_outputs(entry, outputs := tensors_in(result))
        for tensor, slot in zip(outputs[:1], entry.outputs, strict=False):
            if has_numbers(tensor) and tensor.numel() <= _MAX_COMPARED_ELEMENTS:
                self.probe(Why.RESULT, entry.place, tensor, slot)

    def _model_of(self, root: Module) -> Model:
        model = self.tape.models.get(id(root)) or self._models.get(id(root))
        if model is None or not model.refresh():
            model = Model(root)
            self._gate.safely(self._meet_model, root)
            for statistic in model.statistics():
                self._note_as_models(statistic)
        self.tape.models[id(root)] = model
        return model

    def probe(self, why: Why, place: Place, tensor: torch.Tensor, item: object = None) -> Probe:
        """Before the next entry."""
        self.tape.probes.append(probe := Probe(why, place, len(self.tape.entries), start_reading(tensor), item))
        return probe

    def probe_operands(self, why: Why, entry: Entry, packer: Packer) -> None:
        """Call before `add`."""
        for tensor in [tensor for tensor in packer.tensors if has_numbers(tensor)]:
            self.probe(why, entry.place, tensor, packer.pack(tensor))

    def label(self, tensors: list[torch.Tensor], batch: LoadedBatch) -> None:
        """They keep the label beyond this tape, since trainers load ahead."""
        for tensor in tensors[:_MAX_BATCH_TENSORS]:
            self._batches[id(tensor)] = weakref.ref(tensor, partial(self._batches.pop, id(tensor))), batch
