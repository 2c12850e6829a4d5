"""What the side panel shows for an op or a box. Stacks are stored once, since most ops share theirs."""

from collections.abc import Sequence
from typing import Any

from analyzer.findings.graph import Box
from analyzer.findings.report import Entry, Picture
from analyzer.findings.report.excerpt import Tensor, kinds_in
from analyzer.reading.model import KIND_NAMES, Frame, Op, TensorArgument, TorchArgument, Value
from analyzer.render import graph_words
from analyzer.render.report.blocks import Block, Budget, line_of, op_title
from analyzer.words import contents, counted, form, number, place

_MOST_VALUES, _MOST_ARGUMENTS, _MOST_FRAMES = 8, 16, 24


class Details:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}

    def shared(self) -> dict[str, Any]:
        frames = [(f"{place(frame)} in {frame.function}", frame.code, frame.origin == "user") for frame in self._frames]
        return {"frames": frames, "stacks": list(self._stacks)}

    def op(self, entry: Entry) -> Block:
        op, made = entry.op, kinds_in(entry.op.outputs)
        arguments = [
            f"{name}={_argument(argument)}"
            for name, argument in op.arguments.items()
            if argument is not None and not _holds_tensors(argument)
        ]
        return {
            "id": op.id,
            "title": op_title(op),
            "phase": op.phase,
            "module": op.module or "",
            "line": line_of(op.location),
            "code": op.location.code if op.location else "",
            "style": entry.part,
            "kinds": [name for kind, name in KIND_NAMES.items() if kind in made],
            "arguments": arguments[:_MOST_ARGUMENTS],
            "inputs": _tensors(entry.inputs, len(op.inputs)),
            "outputs": _tensors(entry.outputs, len(op.outputs)),
            "forward": entry.forward,
            "stack": self._stack(op.stack),
        }

    def box(self, picture: Picture, at: int, culprit: Op | None) -> Block:
        graph, box = picture.graph, picture.graph.boxes[at]
        lists = {"leaf tensors": [_value(leaf.value, leaf.name) for leaf in box.leaves]}
        if box.value and (graph.backward or box.kind in ("fold", "harm")):
            lists = {"gradient" if graph.backward else "result": [_value(box.value)], **lists}
        notes = [*graph_words.tags(box), *(f"named “{name}”" for name in box.names[:_MOST_VALUES])]
        if box.kind == "fold":
            option = f"--module {box.module}" if box.module else "--full"
            backward = "--backward" if graph.backward else "--forward"
            notes.append(graph_words.where(box, graph))
            notes.append(f"to draw it: `nananalyze graph TRACE --step {graph.step} {backward} {option}`")
        ran = picture.node_ops.get(at, ())
        span = picture.spans.get(at)
        return {
            "title": box.title,
            "notes": notes,
            "lists": {title: values for title, values in lists.items() if values},
            "op": self._budget.link(_main_op(box, ran, culprit)),
            "ran": [self._budget.link(op) for op in ran],
            "span": f"{graph.step}:{span[0]}-{span[1]}" if span else None,
        }

    def _stack(self, stack: Sequence[Frame]) -> int:
        shown = [frame for frame in stack if frame.origin in ("user", "library")] or stack
        frames = tuple(self._frames.setdefault(frame, len(self._frames)) for frame in shown[-_MOST_FRAMES:])
        return self._stacks.setdefault(frames, len(self._stacks))


def _main_op(box: Box, ran: Sequence[Op], culprit: Op | None) -> Op | None:
    """The culprit, in either direction's graph. Of an autograd node, the last op that computed anything."""
    if box.status == "culprit" and box.kind == "op":
        return culprit
    return next((op for op in reversed(ran) if "view" not in op.operator.traits), box.op)


def _tensors(shown: Sequence[Tensor], count: int) -> list[tuple[str | None, ...]]:
    rest = [(f"and {counted(count - len(shown), 'more tensor')}", "", "")] * (count > len(shown))
    return [*((*_value(tensor.value, tensor.name), tensor.producer) for tensor in shown), *rest]


def _value(value: Value, name: str | None = None) -> tuple[str, str, str]:
    summary = value.summary
    has_spread = summary is not None and summary.min < summary.max
    moments = f"mean {number(summary.mean)}, rms {number(summary.rms)}" if summary and has_spread else ""
    zeros = counted(summary.zero, "zero") if summary and summary.zero and has_spread else ""
    title = " ".join(filter(None, (name or value.name, form(value))))
    return title, contents(value), ", ".join(filter(None, (moments, zeros)))


def _holds_tensors(argument: Any) -> bool:
    return any(isinstance(item, TensorArgument) for item in (argument if isinstance(argument, list) else [argument]))


def _argument(argument: Any) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(map(_argument, argument[:_MOST_VALUES]))}{', …' * (len(argument) > _MOST_VALUES)}]"
    return argument.name if isinstance(argument, TorchArgument) else repr(argument)
