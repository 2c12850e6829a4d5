"""What each step shows of each parameter and named tensor."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, Literal

import numpy as np

from analyzer.dataflow.autograd import autograd
from analyzer.dataflow.index import dataflow
from analyzer.findings.grads.marks import AROUND_UPDATE, mark_rows
from analyzer.findings.grads.norms import Norms, was_skipped
from analyzer.reading.step import Step
from analyzer.words import form
from recorder.tracefile.schema import NO_ROW, MarkFlag, Role, ValueFlag

Content = Literal["none", "zero", "non-finite", "some"]
_CONTENTS = ("none", "zero", "some", "non-finite")
_REQUIRES_GRAD, _NOT_LEAF, _AFTER_UPDATE = map(int, (MarkFlag.REQUIRES_GRAD, MarkFlag.NOT_LEAF, MarkFlag.AFTER_UPDATE))


@dataclass(slots=True)
class Sighting:
    """One tensor in one step. Values are indices, since a long trace has many sightings and few are shown."""

    step: int
    value: int
    storage: int
    requires_grad: bool
    backward: bool  # the step ran a backward pass
    skipped: bool  # by `GradScaler`
    leaf: bool = True
    parameter: bool = True
    declared: bool = True  # a parameter or named; any other leaf may be an input, as for a gradient penalty
    node: int = NO_ROW  # for a tensor that is not a leaf, the node that made it
    norm: float | None = None  # of its gradient
    content: Content = "none"
    content_at_update: Content = "none"
    optimizer: str | None = None
    update_position: int = 0
    fingerprints: set[int] = field(default_factory=set)


class Sightings:
    """Collects the sightings of step after step."""

    def __init__(self) -> None:
        self.by_name = defaultdict[str, list[Sighting]](list)
        self.backward_steps = 0
        self.update_steps = 0
        self._named: dict[str, tuple[int, dict[str, Any]]] = {}  # the storage and the note's facts

    def add(self, step: Step) -> None:
        seen = _Step(step)
        self.backward_steps += seen.backward
        self.update_steps += bool((step.column("marks", "flags") & AROUND_UPDATE).any())
        found = seen.marked()
        for name, sighting in self._named_in(seen):
            found.setdefault(name, sighting)
        for name, sighting in found.items():
            self.by_name[name].append(sighting)

    def _named_in(self, seen: "_Step") -> Iterator[tuple[str, Sighting]]:
        fresh = {note.facts["name"]: note.facts for note in seen.step.notes("name") if note.facts["value"] != NO_ROW}
        self._named |= {name: (seen.storages[facts["value"]], facts) for name, facts in fresh.items()}
        for name, (storage, facts) in self._named.items():
            values = dataflow(seen.step).values_in(storage)
            if len(values):
                yield name, seen.named(facts["value"] if name in fresh else int(values[0]), facts)


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}#{number}" for number in count(2)))


class _Step:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.backward = bool((step.column("marks", "role") == Role.ROOT).any())
        self.storages: list[int] = step.column("values", "storage").tolist()
        self._norms = Norms(step)
        self._spellings: dict[str, Iterator[str]] = {}  # resumed, since thousands of leaves may share a name
        self._skipped = was_skipped(step)
        self._measured = step.summary_rows != NO_ROW
        self._fingerprints = step.summary_column("fingerprint")
        self._zero = self._measured & (step.value_peaks == 0)

    def _sighting(self, value: int, requires_grad: bool) -> Sighting:
        return Sighting(self.step.number, value, self.storages[value], requires_grad, self.backward, self._skipped)

    def _content(self, value: int) -> Content:
        if value == NO_ROW:
            return "none"
        return "non-finite" if self.step.value_kinds[value] else "zero" if self._zero[value] else "some"

    def _take_gradient(self, sighting: Sighting, value: int, *, scaled: bool = True) -> None:
        """Of several backward passes, keeps the gradient that comes latest in `_CONTENTS`."""
        content = self._content(value)
        if _CONTENTS.index(content) >= _CONTENTS.index(sighting.content):
            sighting.content, sighting.norm = content, self._norms.of(value, scaled=scaled)

    def _take_contents(self, sighting: Sighting, value: int) -> None:
        if self._measured[value]:
            sighting.fingerprints.add(int(self._fingerprints[value]))

    def marked(self) -> dict[str, Sighting]:
        found: dict[str, Sighting] = {}
        for mark in mark_rows(self.step, Role.PARAMETER):
            sighting = found.get(mark.name) or found.setdefault(mark.name, self._sighting(mark.value, False))
            sighting.requires_grad |= bool(mark.flags & _REQUIRES_GRAD)
            sighting.leaf = not mark.flags & _NOT_LEAF
            self._take_contents(sighting, mark.value)
            if mark.flags & _AFTER_UPDATE:
                sighting.optimizer = self.step.texts.name(mark.optimizer) or "the optimizer"
                sighting.update_position = mark.position
        self._add_leaves(found)
        for mark in mark_rows(self.step, Role.GRADIENT):
            if mark.name in found and mark.flags & AROUND_UPDATE:
                found[mark.name].content_at_update = self._content(mark.value)
                if found[mark.name].content == "none":  # set by hand, as for master weights
                    self._take_gradient(found[mark.name], mark.value, scaled=False)
            elif mark.name in found:
                self._take_gradient(found[mark.name], mark.value)
        return found

    def _add_leaves(self, found: dict[str, Sighting]) -> None:
        """Adds what only the autograd graph shows: leaves in no module or optimizer, and contents before updates."""
        by_place = {self._place(sighting.value): sighting for sighting in found.values()}
        for node, leaf in autograd(self.step).leaves.items():
            if sighting := by_place.get(self._place(leaf)):
                sighting.requires_grad = True  # even if it was frozen again by the end of the step
                self._take_contents(sighting, leaf)
            elif dataflow(self.step).producers[leaf] == NO_ROW:
                sighting = self._sighting(leaf, True)
                by_place[self._place(leaf)] = found[self._free_name(leaf, found)] = sighting
                sighting.parameter = self._has_flag(leaf, ValueFlag.PARAMETER)
                sighting.declared = self._has_flag(leaf, ValueFlag.PARAMETER | ValueFlag.NAMED)
                self._take_versions(sighting)
                self._take_received(sighting, node, 0)

    def _free_name(self, leaf: int, taken: Container[str]) -> str:
        value = self.step.value(leaf)
        name = value.name or f"unnamed {form(value)}"
        return next(free for free in self._spellings.setdefault(name, _numbered(name)) if free not in taken)

    def _take_received(self, sighting: Sighting, node: int, slot: int) -> None:
        received = self.step.node(node).received.get(slot)
        self._take_gradient(sighting, NO_ROW if received is None else received.index)

    def _has_flag(self, value: int, flags: ValueFlag) -> bool:
        return bool(self.step.column("values", "flags").item(value) & flags)

    def _take_versions(self, sighting: Sighting) -> None:
        place = self._place(sighting.value)
        for value in dataflow(self.step).values_in(place[0]).tolist():
            if self._place(value) == place:
                self._take_contents(sighting, value)

    def _place(self, value: int) -> tuple[int, int, int]:
        offset, layout = (self.step.column("values", name).item(value) for name in ("offset", "layout"))
        return self.storages[value], offset, layout

    def named(self, value: int, facts: dict[str, Any]) -> Sighting:
        step = self.step
        sighting = self._sighting(value, bool(facts["requires_grad"]))
        sighting.leaf = bool(facts["leaf"])
        sighting.parameter = sighting.leaf and self._has_flag(value, ValueFlag.PARAMETER)
        if sighting.leaf:
            self._take_versions(sighting)
            sharing = dataflow(step).values_in(self.storages[value])
            nodes = np.isin(step.column("nodes", "leaf"), sharing) & sighting.requires_grad
        else:
            nodes = step.column("nodes", "sequence") == facts["sequence"]
        for node in np.flatnonzero(nodes).tolist():
            sighting.node = node
            self._take_received(sighting, node, facts["slot"])
        return sighting
