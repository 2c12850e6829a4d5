"""Summaries that have yet to arrive, and the work that waits for them.

A CPU tensor is measured at once. A GPU's summaries stay in a buffer there until many are read back together, so
whatever depends on one is handed to `when_measured`.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from recorder import stats
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Value
from recorder.internals.private import Unobserved

_BATCH_ROWS = 2048


class Promise(list[Value]):
    """A summary on its way. It holds the value that it is about, and then that value's views."""


class _Queue:
    """The summaries of one stream, which no other stream writes or reads."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._stream = stream
        self._buffer = stats.new_buffer(_BATCH_ROWS, device)
        self._rows = self._buffer.unbind()
        self.promises: list[Promise] = []

    def add(self, tensor: torch.Tensor) -> Promise | None:
        if not stats.measure_into(tensor, self._rows[len(self.promises)]):
            return None
        self.promises.append(Promise())
        return self.promises[-1]

    def deliver(self, rows: Rows) -> None:
        promises, self.promises = self.promises, []
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            measurements = stats.read_back(self._buffer, len(promises))
        for promise, measurement in zip(promises, measurements, strict=True):
            for value in promise:
                value.measurement = measurement
            if promise:
                rows.add_summary(promise[0].index, measurement.packed)


class Backlog:
    def __init__(self, rows: Rows, report_fault: Callable[[Exception], None]) -> None:
        self._rows = rows
        self._report_fault = report_fault
        self.late_devices = ("cuda", "cpu") if os.environ.get("NANANALYZE_BATCHED") == "1" else ("cuda",)
        self.is_pending = False  # while it is, no op is known to be finite
        self._queues: dict[tuple[torch.device, Any], _Queue] = {}
        self._waiting: dict[int, Promise] = {}  # by the index of the value that owns the summary
        self._followups: list[Callable[[], None]] = []

    def promise(self, tensor: torch.Tensor) -> Promise | None:
        device, stream = tensor.device, None
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return None
            stream = torch.cuda.current_stream(device)
        with Unobserved():
            queue = self._queues.get((device, stream))
            if queue is None:
                queue = self._queues[device, stream] = _Queue(device, stream)
            elif len(queue.promises) == _BATCH_ROWS:
                self.settle()
            self.is_pending = True
            return queue.add(tensor)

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
        if self.is_pending:
            self._followups.append(action)
        else:
            action()

    def settle(self) -> None:
        """The only place where the recorder waits for a device."""
        if not self.is_pending:
            return
        followups, self._followups, self._waiting, self.is_pending = self._followups, [], {}, False
        followups[:0] = [partial(queue.deliver, self._rows) for queue in self._queues.values() if queue.promises]
        with Unobserved():
            for action in followups:
                try:
                    action()
                except Exception as error:
                    self._report_fault(error)

    def close(self) -> None:
        self._queues.clear()
        self._followups.clear()
