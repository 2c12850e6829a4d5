"""Makes a tape's calls again. Use on the stage's thread, under a shield."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from recorder.capture.ledger.graph import node_counter
from recorder.internals.private import Unobserved
from recorder.internals.tensors import memory_of, node_of
from recorder.loop.listener import Backward, Listener, LoadedBatch
from recorder.session import Session
from recorder.stacks.stand_ins import call_under
from recorder.taping.conditions import under
from recorder.taping.losses import Losses
from recorder.taping.packing import ATOMS, Borrowed, Exposed, Holder, InBatch, Rewound, blank, tensors_in
from recorder.taping.reel import start_reading
from recorder.taping.shield import Refused, Shield, refill_table
from recorder.taping.tape import Box, Entry, Probe, Slot, Tape, Why
from recorder.tracefile import files
from recorder.watching import measuring


class Member(NamedTuple):
    """Packs whatever a module holds under a name when the tape has been played."""

    table: dict[str, Any]
    key: str


class Rows(NamedTuple):
    """An edit of a batch: for each of its rows, the row to take instead."""

    batch: LoadedBatch
    picks: list[int]


class _ReachedUpdate(BaseException):
    """A box holds the optimizer's step, before which the tape was checked."""


class Player(Listener):
    def __init__(
        self, session: Session, shield: Shield, tape: Tape, edit: Rows | None = None, *, stays_compiled: bool = False
    ) -> None:
        self._stays_compiled = stays_compiled
        self._session, self._shield, self._tape, self._edit = session, shield, tape, edit
        self._twins: dict[Slot, torch.Tensor] = {}
        self._edited: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._noted_batches: set[tuple[LoadedBatch, int]] = set()
        self._detached: dict[int, torch.Tensor] = {}
        self._probes: defaultdict[int, list[Probe]] = defaultdict(list)
        for probe in tape.probes:
            self._probes[probe.position].append(probe)
        self._losses = iter([probe for probe in tape.probes if probe.item is None])
        live = (slot.tensor() for each in (tape, tape.earlier) if each for slot in each.slots.values())
        self._live_nodes = {node_of(tensor) for tensor in live if tensor is not None} - {None}
        self.numbers: dict[Probe, float] = {}
        self.reached_update = False

    def play(self) -> Generator[int, None, None]:
        """Yields each position once its probes are taken. Call `rewind` first."""
        listeners, entries = self._session.loop.listeners, self._tape.entries
        own: list[Listener] = [self, Losses(self._note_loss)]
        listeners += own
        try:
            for entry in _carried(self._tape):
                self._call(entry)
            done_after = _last_uses(self._tape)
            for position in range(len(entries) + 1):
                self._take_probes(position)
                yield position
                if position < len(entries) and not self.reached_update:
                    self._call(entries[position])
                    for slot in done_after.pop(position, ()):
                        self._twins.pop(slot, None)
        finally:
            for listener in own:
                listeners.remove(listener)

    def rewind(self) -> None:
        for tape in filter(None, (self._tape, self._tape.earlier if _carried(self._tape) else None)):
            for model in tape.models.values():
                self._shield.keep(model.root)
        with Unobserved():
            for tensors, undo in reversed(self._tape.undo.steps):
                for tensor in tensors:
                    self._shield.keep_tensor(tensor)
                    if not isinstance(undo, partial):  # which sets an attribute
                        self._shield.keep_elements(tensor)
                undo()

    def gradient_norms(self, leaves: list[torch.Tensor]) -> list[float]:
        with Unobserved():
            for leaf in leaves:
                self._shield.keep_tensor(leaf)
            return measuring.norms([leaf.grad for leaf in leaves if leaf.grad is not None])

    def before_backward(self, backward: Backward) -> None:
        """A box may reach leaves, and even live graphs, that the tape has not seen."""
        unvisited = backward.nodes()
        seen: set[Any] = {None}
        while unvisited:
            if (node := unvisited.pop()) in seen:
                continue
            if node in self._live_nodes:
                raise Refused("a module or a function reads a tensor of the live graph that it was not given")
            seen.add(node)
            unvisited += (target for target, _ in node.next_functions)
            if hasattr(node, "variable"):
                self._shield.keep_tensor(node.variable)

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        raise _ReachedUpdate

    def _note_loss(self, why: Why, loss: torch.Tensor, is_trained: bool) -> None:
        if probe := next(self._losses, None):
            self._read(probe, loss)

    def _take_probes(self, position: int) -> None:
        for probe in self._probes.get(position, ()):
            with suppress(KeyError):  # the replay has not made it
                if (
                    probe.item is not None
                    and probe.why is not Why.LOST
                    and isinstance(tensor := self._unpack(probe.item), torch.Tensor)
                ):
                    self._read(probe, tensor)

    def _read(self, probe: Probe, tensor: torch.Tensor) -> None:
        with Unobserved():
            (self.numbers[probe],) = measuring.collect([start_reading(tensor)])

    def _call(self, entry: Entry) -> None:
        gate, box = self._session.gate, entry.box
        depth_of_program, gate.expected_depth = gate.expected_depth, entry.conditions.expected_depth
        lent = [(table, dict(table)) for table in (box.lent if box else ())]
        try:
            call = self._prepare(entry)
            catch = _Leaks(box) if box and box.leaks else None
            self._shield.on_results = catch.notice if catch else None
            with under(entry.conditions, stays_compiled=self._stays_compiled):
                result = call_under(entry.place.stand_ins, entry.owner, call)
        except _ReachedUpdate:
            self.reached_update = True
        except (Exception, SystemExit) as error:
            if not entry.has_raised:
                reason = f"{type(error).__name__}: {files.reason(error)[:200]}"
                raise Refused(f"the call at {entry.place.line} raised only in the replay ({reason})") from None
        else:
            for slot, twin in (
                *zip(entry.outputs, tensors_in(result), strict=False),
                *(catch.found() if catch else ()),
            ):
                self._adopt(slot, twin)
        finally:
            gate.expected_depth, self._shield.on_results = depth_of_program, None
            for table, parameters in lent:
                refill_table(table, parameters)

    def _prepare(self, entry: Entry) -> Callable[[], Any]:
        for table, kept, changeable in entry.box.attributes if entry.box else ():
            self._shield.keep(table)
            refill_table(table, kept | {key: self._unpack(kept[key]) for key in changeable})
        self._shield.keep(entry.func)
        call = partial(entry.func, *self._unpack(entry.args), **self._unpack(entry.kwargs))
        for restore in entry.generators:
            restore()
        return call

    def _adopt(self, slot: Slot, twin: torch.Tensor) -> None:
        self._twins[slot] = twin
        if slot.memory is not None and (memory := slot.memory()) is not None:
            self.share_past(twin, memory)

    def share_past(self, twin: torch.Tensor, memory: torch.UntypedStorage | None) -> None:
        if memory is not None and self._session.gate.is_recording and memory_of(twin) is not None:
            self._session.gate.safely(self._session.values.share_past, twin, memory)

    def _unpack(self, item: Any) -> Any:
        kind = type(item)
        if kind in ATOMS:
            return item
        if kind is Slot:
            return self._twins[item]
        if kind is tuple or kind is list:
            return kind(map(self._unpack, item))
        if kind is dict:
            return {key: self._unpack(each) for key, each in item.items()}
        if kind is Borrowed:
            return self._twins[item.slot] if item.slot in self._twins else self._with_new_graph(item.detached)
        if kind is Exposed:
            return self._twins[item.slot] if _are_alike(self._twins[item.slot], item.copy) or self._edit else item.copy
        if kind is InBatch:
            tensor = self._unpack(item.item)
            if (item.batch, key := id(memory_of(tensor))) not in self._noted_batches:
                self._noted_batches.add((item.batch, key))
                self._session.batches.after_loading(item.batch, tensor)
            return self._with_rows_picked(item.batch, tensor)
        if kind is Holder:
            made = blank(item.kind, self._unpack(item.items))
            if item.attributes:
                object.__getattribute__(made, "__dict__").update(self._unpack(item.attributes))
            return made
        if kind is Member:
            return item.table[item.key]
        if issubclass(kind, torch.Tensor) and node_of(item) is not None:  # a later write has put it in the live graph
            with Unobserved():
                return self._detached.setdefault(id(item), item.detach())
        self._shield.keep(item.generator if kind is Rewound else item)
        if kind is Rewound:
            item.restore()
            return item.generator
        return item

    def _with_new_graph(self, detached: torch.Tensor) -> torch.Tensor:
        """Not a leaf, which could not be written in place."""
        with Unobserved(), torch.enable_grad():
            made = detached.detach().requires_grad_().clone()
        self.share_past(detached, memory_of(made))
        return made

    def _with_rows_picked(self, batch: LoadedBatch, tensor: torch.Tensor) -> torch.Tensor:
        """Once for each tensor, since a call may write into it."""
        if self._edit is None or self._edit.batch is not batch or tensor.shape[:1] != (len(self._edit.picks),):
            return tensor
        if id(tensor) not in self._edited:
            picked = tensor[self._edit.picks]
            self._edited[id(tensor)] = self._edited[id(picked)] = tensor, picked
        return self._edited[id(tensor)][1]


class _Leaks:
    """Catches what left a box by a hook or an attribute. A result gets its node only after the shield has seen it."""

    def __init__(self, box: Box) -> None:
        self._leaks, self._first_node = box.leaks, node_counter()
        self._nodes = {node for node, _ in box.leaks}
        self._candidates: list[torch.Tensor] = []

    def notice(self, results: list[torch.Tensor]) -> None:
        if node_counter() - 1 - self._first_node in self._nodes:
            self._candidates += results

    def found(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        for tensor in self._candidates:
            node = node_of(tensor)
            if node is not None and (
                slot := self._leaks.get((node._sequence_nr() - self._first_node, tensor.output_nr))
            ):
                yield slot, tensor


def _are_alike(twin: torch.Tensor, copy: torch.Tensor) -> bool:
    with Unobserved():
        return twin.shape == copy.shape and bool(((twin == copy) | ((twin != twin) & (copy != copy))).all())


def _made_by(entry: Entry) -> list[Slot]:
    return [*entry.outputs, *(entry.box.leaks.values() if entry.box else ())]


def _carried(tape: Tape) -> list[Entry]:
    """The calls from before the last check that a backward pass goes through, as a GAN's generator's does."""
    needed: set[Slot] = set()
    for entry in reversed(tape.entries):
        if entry.runs_backward or not needed.isdisjoint(_made_by(entry)):
            needed.update(entry.reads)
    earlier = tape.earlier.entries if tape.earlier else []
    stop = max((place + 1 for place, entry in enumerate(earlier) if not needed.isdisjoint(_made_by(entry))), default=0)
    return [entry for entry in earlier[:stop] if not entry.runs_backward]


def _last_uses(tape: Tape) -> dict[int, list[Slot]]:
    """By position, the twins that can be freed after it, so that a replay needs no more memory than the step did."""
    last = {slot: position for position, entry in enumerate(tape.entries) for slot in (*_made_by(entry), *entry.reads)}
    for probe in tape.probes:
        if type(probe.item) is Slot:
            last[probe.item] = max(last.get(probe.item, 0), probe.position)
    done_after = defaultdict(list)
    for slot, position in last.items():
        done_after[position].append(slot)
    return done_after
