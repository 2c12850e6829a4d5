"""Finds the op that made the harmful inf or nan. docs/first-bad.md gives the rules."""

from analyzer.findings.first_bad.answer import FirstBad, Harm, Meeting, Source
from analyzer.findings.first_bad.search import first_bad

__all__ = ["FirstBad", "Harm", "Meeting", "Source", "first_bad"]
