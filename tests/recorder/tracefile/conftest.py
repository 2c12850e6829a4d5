import pytest

from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import write_journal


@pytest.fixture
def journal(tmp_path):
    write_journal(tmp_path / "run.h5")
    return tmp_path / "run.h5"


@pytest.fixture
def sealed(journal):
    seal(journal)
    return journal
