"""Decodes the strings that rows refer to: names, operators, layouts, stacks and arguments."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from analyzer.reading.model import Frame, Layout, Operator, TensorArgument, TorchArgument
from recorder.tracefile.reader import TraceFile

_tensor_argument = cache(TensorArgument)


class Texts:
    """A string that damage took reads as unknown; the trace's `gaps` report the damage."""

    def __init__(self, file: TraceFile) -> None:
        self._file = file
        self.name = cache(self._read_name)
        self._json = cache(self._read_json)
        self.operator = cache(self._read_operator)
        self.layout = cache(self._read_layout)
        self.stack = cache(self._read_stack)

    def _read_name(self, string_id: int) -> str | None:
        try:
            return self._file.text(string_id) or None
        except KeyError:
            return None

    def _read_json(self, string_id: int) -> Any:
        return json.loads(self.name(string_id) or "null")

    def _read_operator(self, string_id: int) -> Operator:
        facts = self._json(string_id) or {"name": "unknown", "traits": []}
        return Operator(facts["name"], frozenset(facts["traits"]))

    def _read_layout(self, string_id: int) -> Layout:
        facts = self._json(string_id)
        if facts is None:
            return Layout("unknown", "unknown", (), None, 0, "unknown")
        strides = None if facts["strides"] is None else tuple(facts["strides"])
        extras = {key: facts[key] for key in ("kind", "conj", "neg") if key in facts}
        return Layout(facts["dtype"], facts["device"], tuple(facts["shape"]), strides, facts["itemsize"], **extras)

    def _read_stack(self, string_id: int) -> tuple[Frame, ...]:
        frames = (self._json(frame) for frame in self._json(string_id) or ())
        return tuple(Frame(*frame[:6]) for frame in frames if frame)

    def arguments(self, string_id: int, scalars: Sequence[float]) -> dict[str, Any]:
        return {name: _decode(argument, scalars) for name, argument in (self._json(string_id) or {}).items()}


def _decode(argument: Any, scalars: Sequence[float]) -> Any:
    if isinstance(argument, list):
        return [_decode(item, scalars) for item in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    if kind == "tensor":
        return _tensor_argument(content)
    if kind == "scalar":
        return scalars[content]
    if kind == "complex":
        return complex(scalars[content], scalars[content + 1])
    return TorchArgument(kind, content)
