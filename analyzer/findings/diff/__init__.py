"""Finds where two runs part. docs/diff.md gives the rules.

`block` reads steps as a dataflow graph, `align` pairs the ops, `pairing` measures every pair with NumPy, `judge`
follows the few doubtful ones downstream, and `explain` words the one that is confirmed.
"""

from analyzer.findings.diff.answer import Diff, Parting
from analyzer.findings.diff.runs import diff

__all__ = ["Diff", "Parting", "diff"]
