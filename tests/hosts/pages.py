"""The examples of the pages that tests/test_manual.py leaves to these tests."""

from tests.support import ROOT
from tests.support.manual import blocks


def examples(page, language):
    return [code for written_in, code in blocks(ROOT / "docs" / page) if written_in == language]
