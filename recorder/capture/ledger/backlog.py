"""Summaries that wait in a device buffer until many are read back at once, and the values that wait for them."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from recorder import stats
from recorder.capture.ledger.layouts import Layout
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Storage, Value, Values, _agree
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved
from recorder.stats import Measurement
from recorder.tracefile.schema import STEP_TABLES, ValueFlag

_BATCH_ROWS = 2048
_OUTSIDE, _REORDERED = int(ValueFlag.OUTSIDE), int(ValueFlag.REORDERED)


def batches_cpu_tensors() -> bool:
    """Only of use for testing this path without a GPU."""
    return os.environ.get("NANANALYZE_BATCHED") == "1"


def batches_are_needed() -> bool:
    # Unlike `is_available`, counting the devices does not keep a later fork from using them.
    return batches_cpu_tensors() or (torch.backends.cuda.is_built() and torch.cuda.device_count() > 0)


class _Queue:
    """The summaries of one stream, which no other stream writes or reads."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._stream = stream
        self._buffer = stats.new_buffer(_BATCH_ROWS, device)
        self._rows = self._buffer.unbind()
        self.owners: list[list[Value]] = []  # for each row, the value that it is about and then that value's views

    def add(self, tensor: torch.Tensor) -> list[Value] | None:
        if not stats.measure_into(tensor, self._rows[len(self.owners)]):
            return None
        self.owners.append([])
        return self.owners[-1]

    def take(self) -> list[tuple[list[Value], Measurement]]:
        owners, self.owners = self.owners, []
        if not owners:
            return []
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            return list(zip(owners, stats.read_back(self._buffer, len(owners)), strict=True))


class BatchedValues(Values):
    """A device's values have no `measurement` until the next `settle`. Rows stay in memory until then."""

    def __init__(self, rows: Rows, variable_name: Callable[[torch.Tensor], str], keep_samples: bool) -> None:
        super().__init__(rows, variable_name, keep_samples)
        self._device_types = ("cuda", "cpu") if batches_cpu_tensors() else ("cuda",)
        self._queues: dict[tuple[torch.device, Any], _Queue] = {}
        self._just_queued: list[Value] | None = None  # from `_measure` to the `_attach` that follows it
        self._waiting: dict[int, list[Value]] = {}  # by the index of the value that owns the summary
        self._followups: list[Callable[[], None]] = []
        self.report_fault: Callable[[Exception], None] = _reraise

    def is_waiting(self, value: Value) -> bool:
        return value.like in self._waiting

    def after_settling(self, action: Callable[[], None]) -> None:
        self._followups.append(action)

    def when_measured(self, action: Callable[[], None]) -> None:
        if self._waiting or self._followups:
            self._followups.append(action)
        else:
            action()

    def settle(self) -> None:
        """The only place where the recorder waits for a device."""
        followups, self._followups, self._waiting = self._followups, [], {}
        followups[:0] = [partial(self._read_back, queue) for queue in self._queues.values()]
        with Unobserved():
            for action in followups:
                try:
                    action()
                except Exception as error:
                    self.report_fault(error)

    def _read_back(self, queue: _Queue) -> None:
        for owners, measurement in queue.take():
            if owners:
                super()._attach(owners[0], measurement)
            for view in owners[1:]:
                view.measurement = measurement

    def close(self) -> None:
        self._queues.clear()
        self._followups.clear()
        super().close()

    def unmeasured(self, tensor: torch.Tensor) -> Value:
        """Like `written`, for elements that are still on their way."""
        _, _, storage, layout, offset = self._locate(tensor)
        storage.note_write(0)
        return self._declare(storage, layout, offset)

    def verified(self, tensor: torch.Tensor) -> Value:
        plain, memory, storage, layout, offset = self._locate(tensor)
        if memory is None or plain.device.type not in self._device_types:
            return super().verified(tensor)
        known = storage.values.get((layout.string_id, offset))
        if known is None or not known.measured:
            known, is_from_last_step = self.read(tensor), storage.trusted and self._earlier(storage, layout, offset)
            if not is_from_last_step:
                return known
        measurement = self._measure(plain, memory, layout, offset)
        value = self._attach(self._declare(storage, layout, offset), measurement)
        self.after_settling(partial(self._compare, value, known, storage))
        return value

    def as_found(self, value: Value, measurement: Measurement) -> Value:
        """A value from outside, to stand in for one whose summary turned out to be stale."""
        self._storage_count += 1
        stand_in, storage = Storage(self._storage_count, self._stamp), value.storage()
        if storage is not None:
            stand_in.names = storage.names
            if storage.values.get((value.layout.string_id, value.offset)) is value:
                storage.note_write(_OUTSIDE)
        return super()._attach(self._declare(stand_in, value.layout, value.offset), measurement)

    def _measure(self, tensor: torch.Tensor, memory: Any, layout: Layout, offset: int) -> Measurement | None:
        self._just_queued, device = None, tensor.device
        if memory is None or device.type not in self._device_types:
            return super()._measure(tensor, memory, layout, offset)
        stream = None
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return None
            stream = torch.cuda.current_stream(device)
        with Unobserved():
            queue = self._queues.get((device, stream))
            if queue is None:
                queue = self._queues[device, stream] = _Queue(device, stream)
            elif len(queue.owners) == _BATCH_ROWS:
                self.settle()
            self._just_queued = queue.add(tensor)
        return None

    def _attach(self, value: Value, measurement: Measurement | None) -> Value:
        owners, self._just_queued = self._just_queued, None
        if owners is not None and measurement is None:
            owners.append(value)
            self._waiting[value.index] = owners
        return super()._attach(value, measurement)

    def _view(
        self, storage: Storage, layout: Layout, offset: int, operator: Operator, base: torch.Tensor, source: Value
    ) -> Value:
        value = super()._view(storage, layout, offset, operator, base, source)
        if value.like != value.index and value.like in self._waiting:
            self._waiting[value.like].append(value)
        return value

    def _first_read(
        self,
        tensor: torch.Tensor,
        plain: torch.Tensor,
        memory: Any,
        storage: Storage,
        layout: Layout,
        offset: int,
        measure: bool,
    ) -> Value:
        earlier = self._earlier(storage, layout, offset)
        value = super()._first_read(tensor, plain, memory, storage, layout, offset, measure)
        if earlier and self.is_waiting(value):
            self.after_settling(partial(self._compare, value, earlier, storage))
        return value

    def _earlier(self, storage: Storage, layout: Layout, offset: int) -> Value | None:
        earlier = storage.earlier.get((layout.string_id, offset)) if storage.earlier else None
        return earlier if earlier and earlier.measurement and not earlier.flags & _REORDERED else None

    def _name_newcomer(self, tensor: torch.Tensor, is_non_finite: bool) -> None:
        # By the time that its summary is known, the variable that holds it may be gone.
        super()._name_newcomer(tensor, is_non_finite or (self._just_queued is not None and tensor.is_floating_point()))

    def _compare(self, value: Value, known: Value, storage: Storage) -> None:
        """If something wrote the storage unseen, puts that write into the rows after the fact."""
        if _agree(value.measurement, known.measurement, ordered=not known.flags & _REORDERED):
            return
        rows = np.frombuffer(self._rows.values, STEP_TABLES["values"])[value.index - self._rows.value_count :]
        version, is_later = int(rows["version"][0]), rows["storage"] == storage.id
        is_unseen = is_later & (rows["version"] == version)
        rows["flags"][is_unseen] = rows["flags"][is_unseen] & ~np.uint8(ValueFlag.PENDING) | _OUTSIDE
        rows["version"][is_later] += 1
        if storage.version == version:
            storage.flags, storage.earlier = _OUTSIDE, None
            storage.values = {key: each for key, each in storage.values.items() if each.index >= value.index}
        storage.version += 1


def _reraise(error: Exception) -> None:
    raise error
