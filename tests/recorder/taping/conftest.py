import pytest
from torch._dynamo.utils import counters

from tests.support.fixtures import leaves_nothing_behind, path  # noqa: F401


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    """An answer is worded otherwise once the process has compiled code."""
    counters.clear()
