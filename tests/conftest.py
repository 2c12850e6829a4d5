import gc
import os
import sys
from collections import Counter

import pytest
from greenlet import greenlet

os.environ.setdefault("OMP_NUM_THREADS", "1")
_frozen_at = {"file": None, "modules": 0}

# These take long for their number of tests, as most start processes or compilers. Handed out last, one of them
# would keep a worker busy when the others have finished.
SLOW_FILES = (
    "test_scripts.py",
    "test_ways_in.py",
    "test_compile.py",
    "test_ranks.py",
    "test_children.py",
    "test_launcher.py",
    "test_keeping.py",
    "test_installation.py",
    "test_manual.py",
    "test_notebooks.py",
    "test_pytest_plugin.py",
    "test_triton.py",
    "test_browser.py",
    "test_interruptions.py",
    "test_interrupts.py",
    "test_lightning.py",
    "test_transformers.py",
    "test_command.py",
    "test_debugger.py",
    "test_deep_graphs.py",
    "test_end_to_end.py",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "stays_compiled: needs torch 2.10, where recorded code stays compiled")
    config.addinivalue_line("markers", "without_pytest_frames: runs at the bottom of a stack of its own")
    config.option.loadscopereorder = False  # xdist would hand out the files by their number of tests alone


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        ranks = {name: rank for rank, name in enumerate(SLOW_FILES)}
        items.sort(key=lambda item: (ranks.get(item.path.name, len(ranks)), -counts[item.path], item.path))


def pytest_unconfigure():
    gc.unfreeze()  # or extensions report at exit that their objects have leaked


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Recording, replaying and analysing each handle every frame of every stack, and pytest adds about forty."""
    test = pyfuncitem.obj
    if pyfuncitem.get_closest_marker("without_pytest_frames"):
        pyfuncitem.obj = lambda **fixtures: greenlet(test).switch(**fixtures)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def freeze_what_is_left(file):
    """Many recordings search the whole heap, which would grow with every library imported and every file tested.

    So an optimizer or a compiled function that a recording is to find must be made within its test.
    """
    if file != _frozen_at["file"] or len(sys.modules) > _frozen_at["modules"] + 100:
        gc.collect()
        gc.freeze()
        _frozen_at.update(file=file, modules=len(sys.modules))


def pytest_runtest_setup(item):
    freeze_what_is_left(item.path)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
    if item.get_closest_marker("stays_compiled"):
        from recorder.internals.eagerness import COMPILED_CODE_SURVIVES_MODES

        if not COMPILED_CODE_SURVIVES_MODES:
            pytest.skip("this torch runs compiled code op by op while it is recorded")
