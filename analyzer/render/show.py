"""`show` in the terminal and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from analyzer.findings.show import Histogram, OpDetails, Operand
from analyzer.reading.model import Op, TensorArgument, TorchArgument
from analyzer.render.json_output import dumps, op_json, value_json
from analyzer.render.tables import bar, with_plots
from analyzer.render.terminal import fact, gap_lines, labelled, source_lines, stack_lines, text
from analyzer.words import contents, form, number, op_at
from recorder.tracefile.schema import OpFlag, ValueFlag

_CONSUMERS_SHOWN = 6


def to_json(details: OpDetails) -> str:
    answer = {
        **op_json(details.op),
        "arguments": {name: _argument_json(argument) for name, argument in details.op.arguments.items()},
        "inputs": [_operand_json(operand) for operand in details.inputs],
        "outputs": [_operand_json(operand) for operand in details.outputs],
        "forward_op": details.forward_op and details.forward_op.id,
        "source": [{"line": line, "code": code} for line, code in details.source],
        "witnesses": details.witnesses,
    }
    return dumps(answer, ops=1, gaps=details.gaps)


def _argument_json(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_argument_json(item) for item in argument]
    return argument_text(argument) if isinstance(argument, TensorArgument | TorchArgument | complex) else argument


def _operand_json(operand: Operand) -> dict[str, Any]:
    return {
        **value_json(operand.value),
        "name": operand.name,
        "label": operand.label,
        "strides": operand.value.layout.strides,
        "producer": operand.producer and operand.producer.id,
        "consumers": [op.id for op in operand.consumers],
        "samples": [{"index": index, "number": sample} for index, sample in operand.samples],
        "saved": operand.saved is not None,
        "histogram": operand.histogram and asdict(operand.histogram),
    }


def argument_text(argument: Any) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(map(argument_text, argument))}]"
    if isinstance(argument, TensorArgument):
        return f"input{argument.position}"
    return str(argument.name) if isinstance(argument, TorchArgument) else repr(argument)


def to_lines(details: OpDetails) -> Iterator[Text]:
    op = details.op
    inside = f", in `{op.node}`" if op.node else ""
    yield text(f"op {op.id}: `{op.name}` in step {op.step}, {op.phase}{inside}", "bold")
    yield from source_lines(op.location, op.module)[:1]
    for line, code in details.source:
        is_own = op.location is not None and line == op.location.line
        yield Text.assemble(
            (f"{line:>4} {'>' if is_own else '|'} ", "bold blue"), text(code, "bold" if is_own else "dim")
        )
    yield from source_lines(op.library_location, arrow=":::")
    yield fact(", ".join(f"{name}={argument_text(item)}" for name, item in op.arguments.items()) or "no arguments")
    if details.forward_op:
        yield fact(f"its forward op is {_reference(details.forward_op)}")
    if op.is_rerun:
        yield fact("it is from a compiled region's graph, which was run again op by op")
    if op.flags & OpFlag.RAISED:
        yield fact("it raised an exception")
    yield from (fact(_witness(witness)) for witness in details.witnesses)
    for operand in details.inputs + details.outputs:
        yield from (Text(), *_operand_lines(operand, operand in details.inputs))
    if op.stack:
        yield from (Text(), text("stack, innermost last:", "bold cyan"), *stack_lines(op.stack))
    yield from gap_lines(details.gaps)


def _witness(witness: dict[str, Any]) -> str:
    operands = [
        f"input{operand['input']} is {number(float(operand['number']))}"
        for operand in witness.get("operands", ())
        if operand.get("number") is not None
    ]
    where = f", where {' and '.join(operands)}" if operands else ""
    return f"output{witness['output']} is {witness['result']} at {witness['index']}{where}"


def _reference(op: Op) -> str:
    return f"{op.id} {op_at(op)}" if op.location else f"{op.id} `{op.node or op.operator.short_name}`"


def _operand_lines(operand: Operand, is_input: bool) -> Iterator[Text]:
    value, summary = operand.value, operand.value.summary
    name = f"`{operand.name}`, " if operand.name else ""
    strides = f", strides {list(value.layout.strides)}" if value.layout.strides else ""
    style = "bold red" if value.kinds else "bold cyan"
    yield labelled(operand.label, f"{name}{form(value)} on {value.layout.device}{strides}", style)
    held = "not yet written" if value.flags & ValueFlag.UNWRITTEN else contents(value)
    if summary and summary.min < summary.max:
        held += f"; mean {number(summary.mean)}, rms {number(summary.rms)}, {summary.zero:,} zero"
    yield fact(held)
    if operand.samples and value.shape:
        yield fact("samples: " + ", ".join(f"{list(index)} {number(sample)}" for index, sample in operand.samples))
    yield fact(_origin(operand) if is_input else _readers(operand.consumers))
    if operand.saved is not None:
        yield fact("saved whole (--save exports it)")
    if operand.histogram and len(operand.histogram.counts) > 1:
        yield from _histogram_lines(operand.histogram)


def _origin(operand: Operand) -> str:
    if operand.producer:
        return f"made by {_reference(operand.producer)}"
    return "from outside the recording" if operand.value.flags & ValueFlag.OUTSIDE else "made in an earlier step"


def _readers(consumers: Sequence[Op]) -> str:
    if not consumers:
        return "read by no later op of this step"
    more = f" and {len(consumers) - _CONSUMERS_SHOWN:,} more" if len(consumers) > _CONSUMERS_SHOWN else ""
    return f"read by {', '.join(map(_reference, consumers[:_CONSUMERS_SHOWN]))}{more}"


def _histogram_lines(histogram: Histogram) -> Iterator[Text]:
    most = max(histogram.counts)
    rows = [
        (number(low), number(high), f"{count:,}")
        for low, high, count in zip(histogram.edges, histogram.edges[1:], histogram.counts, strict=False)
    ]
    header, counts = ("from", "to", "count", ""), histogram.counts
    lines = with_plots(header, rows, (0, 1, 2), lambda room: (bar(count / most, room) for count in counts))
    return (Text("   ") + line for line in lines)
