"""Real gloo ranks on loopback. They are forked, which saves each the import of torch."""

import json
import multiprocessing
import os
import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

import recorder

needs_ranks = pytest.mark.skipif(not hasattr(os, "fork") or not dist.is_available(), reason="needs fork and gloo")
RANKS = 3


def in_processes(function, *argument_lists):
    processes = [multiprocessing.get_context("fork").Process(target=function, args=each) for each in argument_lists]
    for process in processes:
        process.start()
    for process in processes:
        process.join(90)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert codes == [0] * len(processes)


def on_ranks(folder, program):
    """What `program(rank)` returns on each rank, with the recorder's warnings."""

    def main(rank):
        os.chdir(folder)
        store = f"file://{folder / 'store'}"
        dist.init_process_group("gloo", store, timedelta(seconds=60), RANKS, rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = program(rank)
        said = [str(warning.message) for warning in caught if warning.category is recorder.RecorderWarning]
        (folder / f"{rank}.json").write_text(json.dumps([result, said]))
        dist.barrier()

    in_processes(main, *[(rank,) for rank in range(RANKS)])
    return zip(*(json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)), strict=True)
