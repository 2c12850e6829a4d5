"""Runs the launcher in a fork of this process, which saves it the import of torch."""

import multiprocessing
import os
import sys

from recorder.launch.run import main
from tests.support import ROOT


def start_launcher(folder, *arguments, **variables):
    """Its output and its children's go to the file `log`."""

    def run():
        os.chdir(folder)
        os.environ.update(variables, PYTHONPATH=str(ROOT))
        sys.stdout = sys.stderr = log = open("log", "a", buffering=1)  # noqa: SIM115
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        main(list(arguments))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def status_of(process):
    process.join(300)
    status = process.exitcode
    process.kill()
    return status
