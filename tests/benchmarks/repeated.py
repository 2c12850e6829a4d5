"""Helpers for benchmarks that make a long trace by repeating the rows of a real one."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np

from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import STEP_TABLES


def read_steps(trace):
    """The header, the strings, and each step's tables."""
    with TraceFile(trace) as file:
        steps = [{} for _ in range(file.rows("steps"))]
        for name, columns in STEP_TABLES.items():
            rows = np.empty(file.rows(name), columns)
            for column in columns.names:
                rows[column] = file.column(name, column)
            for step, part in zip(steps, np.split(rows, np.cumsum(file.column("steps", name))[:-1]), strict=True):
                step[name] = part
        return file.header, [(one, file.text(one)) for one in file.column("strings", "id").tolist()], steps


class Done(NamedTuple):
    output: bytes
    seconds: float
    peak_bytes: int

    @property
    def answer(self):
        return json.loads(self.output)


def run_command(*words):
    """A whole `nananalyze` command, with Python's start-up. A child inherits its parent's peak memory."""
    command = [sys.executable, "-c", "from analyzer.commands import main; main()", *words]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return Done(output, time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
