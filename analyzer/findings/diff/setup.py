"""What differs around two runs: versions, seeds, flags and the user's source."""

import difflib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from analyzer.findings.diff.answer import Change, SourceChange
from analyzer.reading.trace import Trace


def _facts(setup: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, fact in setup.items():
        flat.update(_facts(fact, f"{prefix}{key}.") if isinstance(fact, dict) else {prefix + key: fact})
    return flat


def setup_changes(a: Trace, b: Trace) -> tuple[Change, ...]:
    ours, theirs = _facts(a.setup), _facts(b.setup)
    names = (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
    return tuple(Change(name, ours.get(name), theirs.get(name)) for name in names)


def allows_tf32(trace: Trace) -> bool:
    facts = _facts(trace.setup)
    return bool(facts.get("device.gpu") and (facts.get("flags.matmul_tf32") or facts.get("flags.cudnn_tf32")))


def source_changes(a: Trace, b: Trace) -> tuple[SourceChange, ...]:
    """Files are paired by the longest common end of their paths, since checkouts lie in other folders."""
    ours, theirs = _whole_files(a), _whole_files(b)
    pairs = []
    for file in list(ours):
        best = max(theirs, key=lambda other: _common_end(file, other), default=None)
        if best is not None and _common_end(file, best):
            pairs.append((file, best))
            ours.remove(file)
            theirs.remove(best)
    if len(ours) == len(theirs) == 1:
        pairs.append((ours[0], theirs[0]))
    return tuple(change for files in pairs for change in _changed_lines(a, b, *files))


def _whole_files(trace: Trace) -> list[str]:
    files = (str(note.facts["file"]) for note in trace.notes("source") if note.facts["first_line"] == 1)
    return [file for file in dict.fromkeys(files) if "-packages" not in file]


def _common_end(path: str, other: str) -> int:
    parts = (reversed(PurePosixPath(one.replace("\\", "/")).parts) for one in (path, other))
    alike = [left == right for left, right in zip(*parts, strict=False)]
    return [*alike, False].index(False)


def _changed_lines(a: Trace, b: Trace, file_a: str, file_b: str) -> Iterator[SourceChange]:
    ours, theirs = (
        [(number, line.rstrip()) for number, line in sorted(lines.items()) if line.strip()]
        for lines in (a.source(file_a), b.source(file_b))
    )
    left, right = [line for _, line in ours], [line for _, line in theirs]
    if left == right or not (left and right):
        return
    for action, i, i_end, j, j_end in difflib.SequenceMatcher(None, left, right).get_opcodes():
        if action != "equal":
            numbers = ours[min(i, len(ours) - 1)][0], theirs[min(j, len(theirs) - 1)][0]
            cells = _cell(a, file_a), _cell(b, file_b)
            yield SourceChange(file_a, file_b, *numbers, tuple(left[i:i_end]), tuple(right[j:j_end]), *cells)


def _cell(trace: Trace, file: str) -> int | None:
    return next((note.facts.get("cell") for note in trace.notes("source") if note.facts["file"] == file), None)
