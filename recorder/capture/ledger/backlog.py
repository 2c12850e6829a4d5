"""Summaries that have yet to arrive, and the work that waits for them.

A CPU tensor is measured at once. A device's tensors are gathered into a batch, which is launched when it is large or
one of them is about to change, and lands when the device has got to it. Whatever depends on a summary is handed to
`when_measured`.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from recorder import stats
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Value
from recorder.internals import devices
from recorder.internals.private import Unobserved
from recorder.stats import Elements

_MOST_TENSORS = 2048
_MOST_BYTES = 2 << 30  # reading them takes a GPU far longer than launching the batch takes the host
_SHARE_OF_SPARE_MEMORY = 3  # a third
_LAUNCHES_PER_LOOK_AT_MEMORY = 16


class Promise(list[Value]):
    """A summary on its way. It holds the value that it is about, and then that value's views."""


class Batch:
    """What has gathered on one stream between two launches."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self.elements: list[Elements] = []
        self.promises: list[Promise] = []
        self.read: set[int] = set()  # the ids of the storages that it summarises
        self.kept: dict[int, torch.UntypedStorage] = {}  # those and the ones held as evidence
        self.size = 0  # of those, in bytes
        self.holds: dict[int, dict[Value, Any]] = {}  # what `Holds` keeps of each storage, by its id
        self.followups: list[Callable[[], None]] = []
        self.flight: stats.Flight | None = None

    def keep(self, memory: torch.UntypedStorage) -> None:
        if id(memory) not in self.kept:
            self.kept[id(memory)] = memory
            self.size += memory.nbytes()


class Backlog:
    def __init__(
        self,
        rows: Rows,
        budget: int,
        report_fault: Callable[[Exception], None],
        report_loss: Callable[[Exception], None],
    ) -> None:
        self._rows = rows
        self._budget = self.room = budget  # the bytes that may stay alive only for its sake
        self._report_fault, self._report_loss = report_fault, report_loss
        self._batches_cpu = os.environ.get("NANANALYZE_BATCHED") == "1"
        self.is_pending = False  # while it is, no op is known to be finite
        self.open = Batch(None)
        self._launched: deque[Batch] = deque()
        self._waiting: dict[int, Promise] = {}  # by the index of the value that owns the summary
        self._launches = 0
        self._is_landing = False

    def is_late(self, device: torch.device) -> bool:
        return self._batches_cpu if device.type == "cpu" else devices.is_batched(device)

    @property
    def batches(self) -> tuple[Batch, ...]:
        return *self._launched, self.open

    def promise(self, elements: Elements) -> Promise:
        stream = devices.current_stream(elements.extent.device)
        if self.open.elements and not (stream == self.open.stream and len(self.open.elements) < _MOST_TENSORS):
            self.launch()
        batch, promise = self.open, Promise()
        self.is_pending, batch.stream = True, stream
        batch.keep(elements.memory)
        batch.read.add(id(elements.memory))
        batch.promises += (promise,)  # with no call between these two, where Ctrl-C could land
        batch.elements += (elements,)
        return promise

    def wait_for(self, promise: Promise, value: Value) -> None:
        promise.append(value)
        self._waiting[value.index] = promise

    def share(self, view: Value) -> None:
        """A view with all the elements of its base gets the base's summary."""
        if view.like in self._waiting:
            self._waiting[view.like].append(view)

    def is_waiting(self, value: Value) -> bool:
        return value.like in self._waiting

    def when_measured(self, action: Callable[[], None]) -> None:
        """Runs the action once every summary so far has arrived. Actions run in the order in which they were given."""
        if self.is_pending and not self._is_landing:
            self.open.followups.append(action)
        else:
            action()

    def before_write(self, memories: Iterable[torch.UntypedStorage]) -> None:
        """Puts the summaries of these storages ahead of the op that is about to write or free them."""
        targets = {id(memory): memory for memory in memories}
        if not self.open.read.isdisjoint(targets):
            self.launch()
        for batch in self._launched:
            if batch.stream and batch.flight and batch.flight.event and not batch.read.isdisjoint(targets):
                # The program has ordered its streams after its own ops, which may be before our launch.
                stream = devices.current_stream(batch.stream.device)
                if stream and stream != batch.stream:
                    stream.wait_event(batch.flight.event)

    def launch(self) -> None:
        """Call before anything that may write a tensor unseen, or end the device's work."""
        batch = self.open
        if batch.elements and batch.flight is None:
            try:
                with Unobserved(), devices.on_stream(batch.stream):
                    batch.flight = stats.start(batch.elements)
                    if self._launches % _LAUNCHES_PER_LOOK_AT_MEMORY == 0:
                        spare = devices.spare_memory(batch.elements[0].extent.device)
                        self.room = max(self._budget, spare // _SHARE_OF_SPARE_MEMORY)
            except Exception as error:
                self._report_loss(error)
            self._launches += 1
        if batch.elements or batch.followups or batch.kept:
            fresh = Batch(batch.stream)
            self._launched += (batch,)
            self.open = fresh

    def make_room(self) -> None:
        """Call between ops. It waits only for the oldest batches, so the device has work meanwhile."""
        if self._is_landing or self.open.size < min(self.room // 2, _MOST_BYTES):
            return
        self.launch()
        while self._launched and (self._has_landed(self._launched[0]) or self._is_over_room()):
            self._land_oldest()

    def settle(self) -> None:
        """Waits until every summary has arrived."""
        if not self.is_pending or self._is_landing:
            return
        self.launch()
        if self._launched:
            self._wait(self._launched[-1])  # the earlier ones of its stream have landed by then
        while self._launched:
            self._land_oldest()
        self.is_pending = False

    def close(self) -> None:
        self.open, self.is_pending = Batch(None), False
        self._launched.clear()

    def _is_over_room(self) -> bool:
        limit = self.room // 2  # the open batch may take the rest
        if sum(batch.size for batch in self._launched) <= limit:
            return False
        kept = {key: memory for batch in self._launched for key, memory in batch.kept.items()}
        return sum(memory.nbytes() for memory in kept.values() if devices.is_dropped(memory)) > limit

    def _has_landed(self, batch: Batch) -> bool:
        """One of the CPU lands as late as a device's could."""
        try:
            return batch.flight is None or (batch.stream is not None and batch.flight.has_landed())
        except RuntimeError:  # the device has failed, and `_land_oldest` will say what that has cost
            return True

    def _wait(self, batch: Batch) -> RuntimeError | None:
        try:
            if batch.flight is not None and not batch.flight.has_landed():
                batch.flight.wait()
        except RuntimeError as error:
            return error
        return None

    def _land_oldest(self) -> None:
        batch = self._launched[0]
        failure = self._wait(batch)
        self._is_landing = True
        try:
            self._launched.popleft()
            with Unobserved():
                if not self._deliver(batch) and failure:
                    self._report_loss(failure)
                for action in batch.followups:
                    try:
                        action()
                    except Exception as error:
                        self._report_fault(error)
        finally:
            self._is_landing = False

    def _deliver(self, batch: Batch) -> bool:
        """Whether anything has arrived."""
        found = batch.flight.measurements() if batch.flight else [None] * len(batch.promises)
        for promise, measurement in zip(batch.promises, found, strict=True):
            for value in promise:
                value.measurement = measurement
            if promise:
                self._waiting.pop(promise[0].index, None)
            if promise and measurement:
                self._rows.add_summary(promise[0].index, measurement.packed)
        return any(found)
