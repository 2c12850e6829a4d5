"""Traces with known contents, written without torch."""

import subprocess
import sys
import textwrap

import numpy as np
from click.testing import CliRunner

from recorder.tracefile import frames
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import RUN_TABLES, STEP_TABLES, StepFlag
from tests.support import ROOT

HEADER = {"run_id": "abc", "rank": 1, "world_size": 2}
PARTS = 2


def part(step, index, rows=1):
    """Bytes that depend only on the arguments, with some tables left out."""
    random = np.random.default_rng([step, index])
    return {
        table: random.bytes(rows * dtype.itemsize)
        for position, (table, dtype) in enumerate(STEP_TABLES.items())
        if (position + step + index) % 3
    }


def step_rows(step, parts=PARTS, rows=1):
    pieces = [part(step, index, rows) for index in range(parts)]
    return {table: b"".join(piece.get(table, b"") for piece in pieces) for table in STEP_TABLES}


def write_step(writer, step, rows=1):
    writer.write_strings([(step + 1, f"name {step}")])
    for index in range(PARTS):
        writer.write_rows(step, part(step, index, rows))
    writer.commit(step, 0)


def write_journal(path, steps=3, rows=1):
    """Returns the size of the file after each step."""
    writer = JournalWriter(path, HEADER)
    writer.write_note(1, b'{"note": 1}', b"data")
    sizes = []
    for step in range(steps):
        write_step(writer, step, rows)
        sizes.append(writer.size)
    writer.close()
    return sizes


def packed(trace, table):
    dtype = (STEP_TABLES | RUN_TABLES)[table]
    rows = np.empty(trace.rows(table), dtype)
    for name in dtype.names:
        rows[name] = trace.column(table, name)
    return rows


def read_steps(trace):
    """Step number -> (flags, packed rows by table)."""
    tables = {table: np.split(packed(trace, table), np.cumsum(trace.column("steps", table))) for table in STEP_TABLES}
    listed = zip(trace.column("steps", "number").tolist(), trace.column("steps", "flags").tolist(), strict=True)
    return {
        number: (flags, {table: pieces[index].tobytes() for table, pieces in tables.items()})
        for index, (number, flags) in enumerate(listed)
    }


def contents(path):
    """Everything that a reader can learn, but for the state."""
    with TraceFile(path) as trace:
        return {
            "header": trace.header,
            "closed": trace.closed,
            "damage": trace.damage,
            "steps": read_steps(trace),
            "strings": {number: trace.text(number) for number in trace.column("strings", "id").tolist()},
            "notes": [packed(trace, table).tobytes() for table in RUN_TABLES],
        }


def committed_steps(path, rows=1):
    """How many steps an undamaged trace has committed, having checked each byte of them and of a step cut short."""
    found = contents(path)
    assert found["damage"] == []
    assert found["header"] == HEADER
    steps = found["steps"]
    assert list(steps) == list(range(len(steps)))
    for number, (flags, tables) in steps.items():
        assert found["strings"][number + 1] == f"name {number}"
        if flags == StepFlag.COMMITTED:
            assert tables == step_rows(number, rows=rows)
        else:
            assert (flags, number) == (0, len(steps) - 1)
            assert tables in [step_rows(number, parts, rows) for parts in range(1, PARTS + 1)]
    return sum(flags == StepFlag.COMMITTED for flags, _ in steps.values())


def list_frames(path):
    found = []
    with open(path, "rb") as file:
        while frame := frames.find_frame(file, found[-1].end if found else 0, path.stat().st_size):
            found.append(frame)
    return found


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def mangled(data, choices):
    start = choices.randrange(len(data))
    stop, other = start + choices.choice([1, 8, 100, 1000]), choices.randrange(len(data))
    size = len(data[start:stop])
    fillings = [bytes(size), b"\xff" * size, choices.randbytes(size), data[other : other + size], b""]
    return data[:start] + choices.choice([*fillings, data[start:stop] * 2]) + data[stop:]


def nananalyze(*arguments):
    from analyzer.commands import main  # not at the top, since the subprocesses have no use for it

    return CliRunner().invoke(main, list(map(str, arguments)))


def start_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def run_python(code, *arguments):
    """Returns stdout and stderr of a program that must succeed."""
    with start_python(code, *arguments) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output, errors
