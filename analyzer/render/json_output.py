"""Strict JSON for every answer, and the shapes that answers share."""

import json
import math
from collections.abc import Sequence
from typing import Any

from analyzer.reading.model import Frame, Op, Value

SCHEMA = 1
_SUMMARY_KEYS = ("nan", "pos_inf", "neg_inf", "zero", "min", "max", "mean", "rms")


def dumps(answer: dict[str, Any], *, ops: int, gaps: Sequence[str]) -> str:
    envelope = {"schema": SCHEMA, "ops": ops, "complete": not gaps, "gaps": list(gaps)}
    return json.dumps(strict({**envelope, **answer}), allow_nan=False, indent=1)


def strict(item: Any) -> Any:
    """The same structure with non-finite numbers as the strings "nan", "inf" and "-inf"."""
    if isinstance(item, float) and not math.isfinite(item):
        return str(float(item))
    if isinstance(item, dict):
        return {key: strict(content) for key, content in item.items()}
    if isinstance(item, list | tuple):
        return [strict(content) for content in item]
    return item


def frame_json(frame: Frame | None) -> dict[str, Any] | None:
    if frame is None:
        return None
    cell = {} if frame.cell is None else {"cell": frame.cell}
    return {"file": frame.file, "line": frame.line, "function": frame.function, "code": frame.code, **cell}


def value_json(value: Value) -> dict[str, Any]:
    """The statistics are null for a value that was not measured."""
    return {
        "id": value.id,
        "name": value.name,
        "shape": list(value.shape),
        "dtype": value.dtype,
        "device": value.layout.device,
        **{key: getattr(value.summary, key, None) for key in _SUMMARY_KEYS},
    }


def op_json(op: Op) -> dict[str, Any]:
    return {
        "id": op.id,
        "op": op.name,
        "node": op.node,
        "step": op.step,
        "rank": op.rank,
        "module": op.module,
        "phase": op.phase,
        "rerun": op.is_rerun,
        "location": frame_json(op.location),
        "stack": [frame_json(frame) for frame in op.stack],
        "inputs": [value_json(value) for value in op.inputs],
        "outputs": [value_json(value) for value in op.outputs],
    }
