"""Finds where two runs part. docs/diff.md gives the rules."""

from analyzer.findings.diff.answer import Diff, Parting

__all__ = ["Diff", "Parting"]
