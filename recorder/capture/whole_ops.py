"""What collectives and compiled regions share: ops whose outputs the recorder works out for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from recorder.capture.hooks.observer import _OPS_PER_FLUSH as OPS_PER_FLUSH
from recorder.capture.ledger.arguments import split
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.rows import packer
from recorder.capture.ledger.values import Value
from recorder.internals.operators import Operator
from recorder.tracefile.schema import OperandFlag

if TYPE_CHECKING:
    from recorder.session import Session

_pack_operand = packer("operands")


def tensors_in(item: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    split((item,), tensors, [])
    return tensors


def arguments_by_name(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: item for argument, item in zip(operator.arguments, args, strict=False)} | kwargs


def write_op(
    session: Session,
    call: Call,
    outputs: list[tuple[Value, bool]],
    collectives: Sequence[dict[str, Any]] = (),
    flags: int = 0,
) -> None:
    """Writes the op's row. Each output comes with whether the op made its elements."""
    call.index, call.outputs = session.rows.op_count, [value for value, _ in outputs]
    rows = b"".join(_pack_operand(value.index, OperandFlag.WRITTEN if is_made else 0) for value, is_made in outputs)
    session.observer._write_row(call, rows, flags)
    call.results, call.lanes = [], []
    if session.trails.concerns(call) or any(value.kinds for value in call.outputs):
        session.trails.follow(call)
    for facts in collectives:
        session.rows.add_note("collective", call.index, facts)
    if call.index % OPS_PER_FLUSH == OPS_PER_FLUSH - 1:
        session.flush()
