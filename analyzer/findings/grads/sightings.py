"""What each step shows of each parameter and named tensor."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from analyzer.findings.grads.norms import AROUND_UPDATE, was_skipped
from analyzer.step import Step
from recorder.tracefile.schema import NO_ROW, MarkFlag, Role, ValueFlag

Content = Literal["none", "zero", "non-finite", "some"]


@dataclass(slots=True)
class Sighting:
    """One tensor in one step. Values are indices, since a long trace has many sightings and few are shown."""

    step: int
    value: int
    requires_grad: bool
    backward: bool  # the step ran a backward pass
    skipped: bool  # by `GradScaler`
    leaf: bool = True
    parameter: bool = True  # or else only named, or only a leaf of the graph
    node: int = NO_ROW  # for a tensor that is not a leaf, the node that made it
    gradient: int = NO_ROW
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
        self.update_steps += bool((step.column("marks", "flags") & int(AROUND_UPDATE)).any())
        found = seen.marked()
        marked = {seen.storages[sighting.value] for sighting in found.values()}
        for name, sighting in self._named_in(seen):
            if not sighting.leaf or seen.storages[sighting.value] not in marked:
                found.setdefault(name, sighting)
        for name, sighting in found.items():
            self.by_name[name].append(sighting)

    def _named_in(self, seen: "_Step") -> Iterator[tuple[str, Sighting]]:
        fresh = {note.facts["name"]: note.facts for note in seen.step.notes("name") if note.facts["value"] != NO_ROW}
        self._named |= {name: (seen.storages[facts["value"]], facts) for name, facts in fresh.items()}
        for name, (storage, facts) in self._named.items():
            values = np.flatnonzero(seen.step.column("values", "storage") == storage)
            if len(values):
                yield name, seen.named(facts["value"] if name in fresh else int(values[0]), facts)


class _Step:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.backward = bool(step.rows("nodes"))
        self.storages: list[int] = step.column("values", "storage").tolist()
        self._skipped = was_skipped(step)
        self._measured = step.summary_rows != NO_ROW
        self._fingerprints = step.summary_column("fingerprint")
        self._zero = self._measured & (step.value_peaks == 0)

    def _sighting(self, value: int, requires_grad: bool) -> Sighting:
        return Sighting(self.step.number, value, requires_grad, self.backward, self._skipped)

    def _content(self, value: int) -> Content:
        if value == NO_ROW:
            return "none"
        return "non-finite" if self.step.value_kinds[value] else "zero" if self._zero[value] else "some"

    def _take_gradient(self, sighting: Sighting, value: int) -> None:
        """Of several backward passes, the one that says most counts."""
        order = ("none", "zero", "some", "non-finite")
        if order.index(self._content(value)) >= order.index(sighting.content):
            sighting.gradient, sighting.content = value, self._content(value)

    def _take_contents(self, sighting: Sighting, value: int) -> None:
        if self._measured[value]:
            sighting.fingerprints.add(int(self._fingerprints[value]))

    def _marks(self, role: Role) -> Iterator[tuple[str, int, int, int, int]]:
        rows = self.step.column("marks", "role") == role
        columns = (self.step.column("marks", name)[rows].tolist() for name in _MARK_COLUMNS)
        for name, value, flags, optimizer, position in zip(*columns, strict=True):
            yield self.step.trace.texts.name(name) or "?", value, flags, optimizer, position

    def marked(self) -> dict[str, Sighting]:
        found: dict[str, Sighting] = {}
        for name, value, flags, optimizer, position in self._marks(Role.PARAMETER):
            if value == NO_ROW:
                continue
            sighting = found.setdefault(name, self._sighting(value, False))
            sighting.requires_grad |= bool(flags & MarkFlag.REQUIRES_GRAD)
            sighting.leaf = not flags & MarkFlag.NOT_LEAF
            self._take_contents(sighting, value)
            if flags & MarkFlag.AFTER_UPDATE:
                sighting.optimizer = self.step.trace.texts.name(optimizer) or "the optimizer"
                sighting.update_position = position
        for name, value, flags, _, _ in self._marks(Role.GRADIENT):
            if name in found and not flags & MarkFlag.AFTER_UPDATE:
                if flags & MarkFlag.BEFORE_UPDATE:
                    found[name].content_at_update = self._content(value)
                if not flags & MarkFlag.BEFORE_UPDATE or found[name].content == "none":
                    self._take_gradient(found[name], value)
        self._add_leaves(found)
        return found

    def _add_leaves(self, found: dict[str, Sighting]) -> None:
        """The graph shows a parameter as it was before an update by hand, and gradients that no mark caught."""
        by_place = {self._place(sighting.value): sighting for sighting in found.values()}
        leaves = self.step.column("nodes", "leaf")
        for node in np.flatnonzero(leaves != NO_ROW).tolist():
            sighting = by_place.get(self._place(int(leaves[node])))
            if sighting is not None:
                sighting.requires_grad = True  # even if it was frozen again by the end of the step
                self._take_contents(sighting, int(leaves[node]))

    def _place(self, value: int) -> tuple[int, int, int]:
        offset, layout = (self.step.column("values", name).item(value) for name in ("offset", "layout"))
        return self.storages[value], offset, layout

    def named(self, value: int, facts: dict[str, Any]) -> Sighting:
        step = self.step
        sighting = self._sighting(value, bool(facts["requires_grad"]))
        sighting.leaf = bool(facts["leaf"])
        sighting.parameter = bool(step.column("values", "flags")[value] & int(ValueFlag.PARAMETER)) and sighting.leaf
        if sighting.leaf:
            place, leaves = self._place(value), step.column("nodes", "leaf")
            sharing = np.flatnonzero(step.column("values", "storage") == place[0]).tolist()
            versions = [other for other in sharing if self._place(other) == place]
            for version in versions:
                self._take_contents(sighting, version)
            nodes, slot = np.flatnonzero(np.isin(leaves, versions)), 0
        else:
            nodes, slot = np.flatnonzero(step.column("nodes", "sequence") == facts["sequence"]), facts["slot"]
        for node in nodes.tolist():
            sighting.node = node
            received = step.node(node).received.get(slot)
            self._take_gradient(sighting, NO_ROW if received is None else received.index)
        return sighting


_MARK_COLUMNS = ("name", "value", "flags", "optimizer", "position")
