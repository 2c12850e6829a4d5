import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "stays_compiled: needs torch 2.10, where recorded code stays compiled")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
    if item.get_closest_marker("stays_compiled"):
        from recorder.internals.eagerness import COMPILED_CODE_SURVIVES_MODES

        if not COMPILED_CODE_SURVIVES_MODES:
            pytest.skip("this torch runs compiled code op by op while it is recorded")
