"""`info` in the terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from rich.text import Text

from analyzer.findings.info import Info
from analyzer.render.json_output import dumps
from analyzer.render.terminal import gap_lines, labelled
from analyzer.words import counted

_RANGES_SHOWN = 12


def to_json(info: Info) -> str:
    return dumps(asdict(info), ops=info.ops, gaps=info.gaps)


def to_lines(info: Info) -> Iterator[Text]:
    name = info.files[0] if len(info.files) == 1 else f"{info.files[0]} and {len(info.files) - 1} more"
    yield labelled("trace", f"{name}: {info.state}, format {info.format}, {info.bytes:,} bytes")
    if info.world_size > 1:
        yield labelled("ranks", f"{len(info.ranks)} of {info.world_size}")
    ranges = [str(first) if first == last else f"{first} to {last}" for first, last in info.step_ranges]
    if len(ranges) > _RANGES_SHOWN:
        ranges[_RANGES_SHOWN - 1 : -1] = ["..."]
    yield labelled("holds", f"{counted(info.ops, 'op')} in {counted(info.steps, 'step')} ({', '.join(ranges)})")
    for key, fact in info.setup.items():
        shown = ", ".join(f"{name}={item}" for name, item in fact.items()) if isinstance(fact, dict) else str(fact)
        yield labelled(key.replace("_", " "), shown)
    if info.exception:
        yield labelled("raised", "{type} in step {step}: {message}".format(**info.exception), "bold red")
    yield from (labelled("note", remark) for remark in info.remarks)
    yield from gap_lines(info.gaps)
    if info.state != "sealed":
        yield labelled(
            "help", "every command reads what is there; once the run has ended, `nananalyze repair` seals it"
        )
