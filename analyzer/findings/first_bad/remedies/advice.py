"""What the remedies have in common."""

from typing import NamedTuple

from analyzer.dataflow.writers import Writers
from analyzer.findings.first_bad.witness import BadElement
from analyzer.reading.model import Op
from analyzer.reading.trace import Trace
from recorder.rules.facts import Cause


class Birth(NamedTuple):
    trace: Trace
    writers: Writers
    element: BadElement
    cause: Cause


class Advice(NamedTuple):
    remedy: str | None = None  # None leaves the cause's own
    edits: Op | None = None  # the op whose line it would change; None if it is about data, weights or settings
    evidence: tuple[str | None, ...] = ()
