"""What marks and the observer do differently where summaries are read back in batches."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from recorder.capture.evidence.holds import BatchedEvidence
from recorder.capture.hooks.observer import Observer
from recorder.capture.ledger.backlog import BatchedValues
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.values import Value
from recorder.capture.steps.marks import Marks
from recorder.capture.whole_ops import write_op
from recorder.tracefile.schema import NO_TEXT, Role

if TYPE_CHECKING:
    from recorder.session import Session


class BatchedMarks(Marks):
    _values: BatchedValues

    def add(
        self, role: Role, name: int, tensor: torch.Tensor | None, flags: int = 0, optimizer: int = NO_TEXT
    ) -> Value | None:
        value = super().add(role, name, tensor, flags, optimizer)
        if value is not None and self._values.is_waiting(value):
            self._values.after_settling(partial(self._judge, role, name, flags, value))
        return value

    def _judge(self, role: Role, name: int, flags: int, value: Value) -> None:
        if (found := value.measurement) and (found[1] or found[2] > self._above):
            self._add_suspect(role, name, flags, value)

    def add_unscaled_loss(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor):
            self._values.look(loss)
            self._values.settle()
        super().add_unscaled_loss(loss)


class BatchedObserver(Observer):
    def __init__(self, session: Session, values: BatchedValues, evidence: BatchedEvidence) -> None:
        super().__init__(session)
        self._batched_values = values
        self._batched_evidence = evidence

    def _after(self, call: Call, result: Any) -> None:
        if call.form.arguments.get("non_blocking") and _arrives_later(call, result):
            write_op(self._session, call, [(self._batched_values.unmeasured(result), True)])
        else:
            super()._after(call, result)
        if call.operator.hands_over and self._may_have_met(call, result):
            self._batched_values.settle()  # the program has just waited too, and its frames will not
            self._session.meetings.after_op()
        self._batched_evidence.make_room()

    def _may_have_met(self, call: Call, answer: object) -> bool:
        if isinstance(answer, float):
            return not math.isfinite(answer)
        return any(map(self._batched_values.is_waiting, call.inputs))


def _arrives_later(call: Call, result: Any) -> bool:
    """A copy from a device into pinned memory returns before its elements are there."""
    return isinstance(result, torch.Tensor) and result.is_cpu and any(tensor.is_cuda for tensor in call.tensors)
