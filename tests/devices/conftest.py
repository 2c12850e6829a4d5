"""These run in a pytest process of their own, `pytest tests/devices`, since the stand-in cannot be unloaded."""

import pytest

from tests.devices.accelerator import DEVICE, gauges


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: needs the stand-in's memory limit, or a context that can be revived")


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and gauges is None:
        pytest.skip("a real GPU is the accelerator")


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def working_device():
    yield
    if gauges is not None:
        gauges.failed = gauges.limit = 0
