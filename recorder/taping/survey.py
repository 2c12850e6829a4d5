"""The check of a tape that has ended: one wait for the device, for all its probes and all that outlives it."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from recorder.internals.tensors import memory_of
from recorder.monitor.harm import Harm
from recorder.monitor.holding import parameters_of
from recorder.taping.places import Place
from recorder.taping.player import Member
from recorder.taping.reel import has_numbers
from recorder.taping.tape import Gradients, Probe, Tape, Why
from recorder.watching import measuring
from recorder.watching.checks import harm_in_gradients, harm_in_loss

NamesOf = Callable[[list[torch.Tensor]], list[str]]


class Update(NamedTuple):
    optimizer: Optimizer
    gradient_scale: float
    is_on_copies: bool = False  # a framework's, of the weights and the gradients, which a replay does not make


class Scaling(NamedTuple):
    scale: float
    is_skipped: bool


@dataclass
class Survey:
    """What the live run knows of one tape."""

    step: int
    tape: Tape
    update: Update | None
    norms: dict[str, float]  # of the gradients, before clipping and without the loss scale
    harm: Harm | None  # that needs no replay to be sure of
    are_gradients_finite: bool
    scaling: Callable[[], Scaling] | None = None  # waits for the device
    error: BaseException | None = None  # that has ended the step
    was_replayed: bool = False

    @property
    def loss(self) -> float | None:
        losses = [probe for probe in self.tape.probes if probe.why is Why.LOSS]
        trained = [probe for probe in losses if probe.is_trained] or losses
        return sum(probe.number for probe in trained) if trained else None

    @property
    def is_on_copies(self) -> bool:
        return self.update is not None and self.update.is_on_copies

    @property
    def total_norm(self) -> float:
        return math.hypot(*self.norms.values())

    @property
    def looks_healthy(self) -> bool:
        return self.harm is None and self.error is None and self.are_gradients_finite

    @property
    def is_skipped(self) -> bool:
        """By a scaler."""
        return self.update is None and self.scaling is not None

    def non_finite(self) -> list[Probe]:
        return [probe for probe in self.tape.probes if not math.isfinite(probe.number)]

    def clues(self) -> set[tuple[object, ...]]:
        """Each is a reason for one replay: only the rules can say whether it is harm."""
        found = {probe.clue for probe in self.non_finite() if probe.why is not Why.RESULT}
        return found | {(entry.place,) for entry in self.tape.entries if entry.has_raised}


def start_gradients(tape: Tape, leaves: list[torch.Tensor]) -> None:
    """Call inside `Unobserved`."""
    gradients: list[Any] = [leaf.grad for leaf in leaves]
    if any(map(is_, gradients, repeat(None))):
        leaves = [leaf for leaf, gradient in zip(leaves, gradients, strict=True) if gradient is not None]
        gradients = [gradient for gradient in gradients if gradient is not None]
    tape.gradients = Gradients(len(tape.entries), leaves, measuring.start_norms(gradients))


def survey(
    step: int, tape: Tape, update: Update | None, names_of: NamesOf, above: float, *, is_skipped: bool
) -> Survey:
    """Call inside `Unobserved`."""
    if update is not None:
        start_gradients(tape, parameters_of(update.optimizer))
    elif is_skipped:
        tape.gradients = None
    lasting = list(_lasting(tape))
    gradients = tape.gradients or Gradients(0, [], [])
    readings = [*gradients.readings, *(probe.reading for probe in tape.probes)]
    numbers = iter(measuring.collect([*readings, *measuring.start_norms([tensor for tensor, _, _, _ in lasting])]))

    scale = update.gradient_scale if update else 1.0
    norms = list(islice(numbers, len(gradients.leaves)))
    norms = norms if scale == 1 else [norm / scale for norm in norms]
    for probe in tape.probes:
        probe.reading = probe.number = next(numbers)
    for (tensor, why, where, item), number in zip(lasting, numbers, strict=True):
        if not math.isfinite(number):
            tape.probes.append(
                Probe(why, where, len(tape.entries), number, item, tensor=weakref.ref(tensor), number=number)
            )

    names = names_of(gradients.leaves)
    losses = (harm_in_loss(step, probe.number, above) for probe in tape.probes if probe.why is Why.LOSS)
    harm = next(filter(None, losses), None)
    if harm is None and update is not None and not sum(norms) <= min(above, 1e300):
        named = [(name, leaf.grad) for name, leaf in zip(names, gradients.leaves, strict=True) if leaf.grad is not None]
        harm = harm_in_gradients(step, named, norms, scale, above)
    unclipped = dict(zip(names, _before_clipping(tape, gradients.leaves, norms), strict=True))
    return Survey(step, tape, update, unclipped, harm, math.isfinite(sum(norms)))


def _lasting(tape: Tape) -> Iterator[tuple[torch.Tensor, Why, Place | str, object]]:
    """What could carry an inf or a nan into a later step. A tensor with a graph does so only once it is detached."""
    for model in tape.models.values():
        for table, key, tensor in model.stored():
            if has_numbers(tensor) and not tensor.requires_grad:
                yield tensor, Why.STORED, key, Member(table, key)
    gradients = {memory for model in tape.models.values() for memory in model.gradient_buffers}  # the update's affair
    for tensor, place, is_replayed in tape.written.values():
        if has_numbers(tensor) and not (gradients and memory_of(tensor) in gradients):
            yield tensor, Why.STORED if is_replayed else Why.LOST, place, tensor
    for slot in tape.slots.values():
        if (
            slot.is_checked
            and not slot.has_graph
            and (alive := slot.tensor()) is not None
            and has_numbers(alive)
            and not alive.requires_grad
        ):
            yield alive, Why.SURVIVOR, slot.place, slot


def _before_clipping(tape: Tape, leaves: list[torch.Tensor], norms: list[float]) -> list[float]:
    for clipped, limit, total in tape.clips:
        if 0 < limit < total.number < math.inf:
            ids, factor = set(map(id, clipped)), total.number / limit
            norms = [norm * factor if id(leaf) in ids else norm for leaf, norm in zip(leaves, norms, strict=True)]
    return norms
