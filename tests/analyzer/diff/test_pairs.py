import inspect
from pathlib import Path

import pytest

from tests.analyzer.diff import faulty_pairs, harmless_pairs  # noqa: F401  (they fill PAIRS)
from tests.analyzer.diff.support import PAIRS, compare, record_pair

pytestmark = pytest.mark.without_pytest_frames


def check(name, answer):
    build, expected, _ = PAIRS[name]
    first = answer.first
    assert answer.verdict in expected["verdict"], first and (first.step, first.phase, first.explanation)
    if first is None:
        return
    wanted = expected["reason"], expected["phase"], expected["step"]
    assert (first.reason, first.phase, first.step) == wanted, first.explanation
    lines, start = inspect.getsourcelines(build)
    culprits = {("faulty_pairs.py", number) for number, line in enumerate(lines, start) if "# culprit" in line}
    named = {(Path(op.location.file).name, op.location.line) for op in (first.a, first.b) if op}
    assert named & culprits if culprits else named, first.explanation


@pytest.mark.parametrize("name", PAIRS)
def test_pair_in_both_directions(name, tmp_path):
    build, _, steps = PAIRS[name]
    a, b = record_pair(build, tmp_path, steps)
    check(name, compare(a, b))
    check(name, compare(b, a))
