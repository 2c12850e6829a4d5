"""A step's marks as light rows: a long trace has too many for `Step.marks`."""

from collections import Counter
from typing import NamedTuple

from analyzer.reading.step import Step
from recorder.tracefile.schema import MarkFlag, Role

AROUND_UPDATE = int(MarkFlag.BEFORE_UPDATE | MarkFlag.AFTER_UPDATE)


class MarkRow(NamedTuple):
    name: str
    value: int
    flags: int
    optimizer: int
    position: int


def mark_rows(step: Step, role: Role) -> list[MarkRow]:
    """Tensors outside a module can share a name, or have none. Those marked together get `#2`, `#3` and so on."""
    wanted = step.column("marks", "role") == role
    rows, together = [], Counter[tuple[int, int, int, int]]()
    for name_id, value, flags, optimizer, position in step.tuples("marks", *MarkRow._fields, rows=wanted):
        key = name_id, flags & AROUND_UPDATE, optimizer, position
        together[key] += 1
        name = step.texts.name(name_id) or "unnamed"
        rows.append(
            MarkRow(name if together[key] == 1 else f"{name}#{together[key]}", value, flags, optimizer, position)
        )
    return rows
