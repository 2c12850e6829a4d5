import pytest

from tests.analyzer.graph import programs


@pytest.fixture(scope="package")
def clean(tmp_path_factory):
    return programs.train(tmp_path_factory.mktemp("graph") / "clean.h5", programs.healthy, steps=2)


@pytest.fixture(scope="package")
def bad_forward(tmp_path_factory):
    return programs.train(tmp_path_factory.mktemp("graph") / "forward.h5", programs.log_of_negative)


@pytest.fixture(scope="package")
def bad_backward(tmp_path_factory):
    return programs.train(tmp_path_factory.mktemp("graph") / "backward.h5", programs.root_of_zero_in_step_2, steps=3)
