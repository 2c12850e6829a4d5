import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture(autouse=True)
def leaves_nothing_behind(recwarn):
    import torch._dynamo  # noqa: F401

    from tests.support.training import hooks

    before = hooks()
    yield
    assert hooks() == before
    assert not [str(warning.message) for warning in recwarn if "nananalyze" in str(warning.message)]
