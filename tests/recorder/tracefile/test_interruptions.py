"""Kills, full disks, lost folders and forks, with real processes."""

import errno
import json
import os
import random
import re
import shutil
import signal
import tempfile
import time

import pytest

from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import HEADER_SIZE
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.scan import JournalScan, Step
from recorder.tracefile.schema import StepFlag
from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import (
    HEADER,
    committed_steps,
    list_frames,
    run_python,
    start_python,
    write_journal,
    write_step,
)


def test_every_prefix_holds_all_its_committed_steps(tmp_path):
    path = tmp_path / "run.h5"
    step_ends = write_journal(path)
    frames = list_frames(path)
    # Building tables for every length would take a minute. They depend only on the scan, which is checked for each.
    edges = {edge + shift for frame in frames for edge in (frame.start, frame.end) for shift in (-1, 0)}
    for size in range(path.stat().st_size, frames[0].end - 1, -1):
        os.truncate(path, size)
        expected = sum(end <= size for end in step_ends)
        with path.open("rb") as file:
            scan = JournalScan(file, frames[0])
            steps = [item for item in scan if isinstance(item, Step) and item.flags == StepFlag.COMMITTED]
        assert [(step.number, len(step.parts)) for step in steps] == [(number, 2) for number in range(expected)]
        assert (scan.damage, scan.closed) == ([], size == frames[-1].end)
        if size in edges:
            assert committed_steps(path) == expected


def test_a_prefix_without_a_header_is_called_truncated(journal):
    first = list_frames(journal)[0]
    for size in (first.end - 1, first.start, first.offset + HEADER_SIZE - 1, first.offset, first.offset - 1, 48, 47, 1):
        os.truncate(journal, size)
        with pytest.raises(TraceError, match="truncated"):
            TraceFile(journal)


# Forks a child for each line of input, which spares each trial the imports.
FORKING = """
    import os, sys, time
    from recorder.tracefile.seal import seal
    from tests.recorder.tracefile.support import *

    def record(path):
        writer = JournalWriter(path, HEADER)
        for step in range(200):
            write_step(writer, step)
            os.write(1, b"%d %d\\n" % (os.getpid(), step + 1))
            time.sleep(0.001)
        time.sleep(300)  # with the file still open

    def repair(path):
        seal(path, progress=lambda done, total: os.write(1, b"%d %d\\n" % (os.getpid(), done)))

    for line in sys.stdin:
        if not os.fork():
            globals()[sys.argv[1]](line.strip())
            time.sleep(300)
            os._exit(1)
        os.wait()
        os.write(1, b"dead\\n")
"""


def begin(server, path):
    print(path, file=server.stdin, flush=True)
    return map(int, server.stdout.readline().split())


def kill(server, child):
    """Returns the numbers that the child had reported."""
    os.kill(child, signal.SIGKILL)
    return [int(line.split()[1]) for line in iter(server.stdout.readline, "dead\n")]


def test_sigkill_while_recording_loses_no_committed_step(tmp_path):
    moments = random.Random(0)
    with start_python(FORKING, "record") as server:
        for trial in range(15):
            path = tmp_path / f"{trial}.h5"
            child, first = begin(server, path)
            time.sleep(moments.uniform(0, 0.03))
            reported = max([first, *kill(server, child)])
            assert committed_steps(path) in (reported, reported + 1)
    seal(path)
    with TraceFile(path) as trace:
        assert (trace.state, trace.closed) == ("sealed", False)


def test_sigkill_while_sealing_leaves_one_whole_state(tmp_path):
    path, moments = tmp_path / "run.h5", random.Random(0)
    write_journal(path, steps=5, rows=2000)
    written = path.read_bytes()
    with start_python(FORKING, "repair") as server:
        for _ in range(12):
            path.write_bytes(written)
            child, _ = begin(server, path)
            time.sleep(moments.uniform(0, 0.3) ** 2)
            kill(server, child)
            assert committed_steps(path, rows=2000) == 5


def test_the_next_sealing_removes_what_a_killed_one_left(journal):
    code = """
        import os, signal, sys
        from recorder.tracefile.seal import seal
        seal(sys.argv[1], progress=lambda done, total: os.kill(os.getpid(), signal.SIGKILL))
    """
    with start_python(code, journal) as process:
        assert process.wait() == -signal.SIGKILL
    assert len(os.listdir(journal.parent)) == 2
    seal(journal)
    assert os.listdir(journal.parent) == [journal.name]
    assert committed_steps(journal) == 3


def test_a_live_trace_can_be_read_and_copied_but_not_sealed_in_place(tmp_path):
    path, counts = tmp_path / "run.h5", []
    with start_python(FORKING, "record") as server:
        child, _ = begin(server, path)
        try:
            for _ in range(5):
                counts += [committed_steps(shutil.copy(path, tmp_path / "copy.h5")), committed_steps(path)]
            with pytest.raises(TraceError, match="still being recorded"):
                seal(path)
            seal(path, tmp_path / "sealed.h5")
        finally:
            kill(server, child)
    assert 1 <= counts[0] <= counts[-1] <= committed_steps(tmp_path / "sealed.h5")
    assert counts == sorted(counts)


def test_a_forked_child_writes_nothing(tmp_path):
    code = """
        import os, sys
        from tests.recorder.tracefile.support import *
        writer = JournalWriter(sys.argv[1], HEADER)
        write_step(writer, 0)
        if not os.fork():
            write_step(writer, 7)
            writer.close()
            sys.exit()
        os.wait()
        assert committed_steps(sys.argv[1]) == 1
        write_step(writer, 1)
    """
    run_python(code, tmp_path / "run.h5")
    assert committed_steps(tmp_path / "run.h5") == 2


# A limit on file size fails a write as a full disk does: first a short write, then an error.
FULL_DISK = """
    import json, resource, sys, warnings
    from recorder.tracefile.errors import TraceError
    from recorder.tracefile.seal import seal
    from tests.recorder.tracefile.support import *

    def fill_at(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
"""


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_full_disk_warns_once_and_keeps_what_was_written(tmp_path, action):
    code = """
    warnings.simplefilter(sys.argv[2])
    fill_at(9000)
    writer = JournalWriter(sys.argv[1], HEADER)
    done = 0
    for step in range(50):
        write_step(writer, step)
        done += not writer.failed
    writer.close()
    print(json.dumps([done, writer.failed.errno]))
    """
    output, errors = run_python(FULL_DISK + code, tmp_path / "run.h5", action)
    done, error = json.loads(output)
    assert error == errno.EFBIG
    assert errors.count("stopped writing") == 1
    assert 0 < committed_steps(tmp_path / "run.h5") == done < 50


def test_a_full_disk_costs_no_trace_when_starting_sealing_or_reading(journal, tmp_path):
    written = journal.read_bytes()
    seal(journal, tmp_path / "sealed.h5")
    code = """
    path = sys.argv[1]
    trials = [(size, lambda: seal(path)) for size in [*range(0, int(sys.argv[2]), 499), int(sys.argv[2]) - 1]]
    trials += [(100, lambda: JournalWriter(path, HEADER, overwrite=True)), (100, lambda: TraceFile(path))]
    for size, attempt in trials:
        fill_at(size)
        try:
            attempt()
        except TraceError as error:
            assert "file too large" in str(error), error
        else:
            raise SystemExit(f"no error at {size}")
    """
    assert run_python(FULL_DISK + code, journal, (tmp_path / "sealed.h5").stat().st_size) == ("", "")
    assert journal.read_bytes() == written
    assert sorted(os.listdir(tmp_path)) == ["run.h5", "sealed.h5"]


def test_ctrl_c_at_any_moment_of_sealing_leaves_a_whole_trace(journal):
    code = """
        import os, random, signal, sys, time
        from pathlib import Path
        from recorder.tracefile.seal import seal
        from tests.recorder.tracefile.support import *
        path, moments, interrupted = Path(sys.argv[1]), random.Random(0), 0
        written = path.read_bytes()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        started = time.monotonic()
        seal(path)
        duration = time.monotonic() - started
        for _ in range(60):
            path.write_bytes(written)
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, duration))
                seal(path)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert committed_steps(path) == 3
        assert interrupted
    """
    run_python(code, journal)
    assert committed_steps(journal) == 3


def test_a_signal_handler_may_write_raise_or_close_at_any_moment(tmp_path):
    code = """
        import signal, sys
        from tests.recorder.tracefile.support import *
        writer, notes, armed, step = JournalWriter(sys.argv[1], HEADER), 0, False, 0

        def handle(*_):
            global notes, armed
            may_raise, armed = armed, False
            writer.write_note(1, b"{}")
            notes += 1
            if notes == 500:
                return writer.close()
            signal.setitimer(signal.ITIMER_REAL, 0.0002)
            if may_raise and notes % 2:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.0002)
        while notes < 500:
            step += 1
            try:
                armed = True
                writer.write_rows(step, {"note_data": b"%9d" % step})
                writer.commit(step, 0)
                armed = False
            except KeyboardInterrupt:
                pass
    """
    run_python(code, tmp_path / "run.h5")
    with TraceFile(tmp_path / "run.h5") as trace:
        assert (trace.damage, trace.closed, trace.rows("run_notes")) == ([], True, 500)
        numbers = trace.column("steps", "number").tolist()
        assert trace.column("note_data", "byte").tobytes() == b"".join(b"%9d" % number for number in numbers)


def test_a_trace_can_be_sealed_as_the_interpreter_exits(journal):
    code = """
        import atexit, sys
        from recorder.tracefile.seal import seal
        atexit.register(seal, sys.argv[1])
    """
    assert run_python(code, journal) == ("", "")
    with TraceFile(journal) as trace:
        assert trace.state == "sealed"


def test_a_removed_folder_warns_once_and_the_trace_is_rescued(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "logs").mkdir()
    writer = JournalWriter(tmp_path / "logs" / "run.h5", HEADER)
    write_step(writer, 0)
    shutil.rmtree(tmp_path / "logs")
    with pytest.warns(RuntimeWarning, match="folder was removed") as caught:
        time.sleep(1.1)  # the writer looks once a second
        write_step(writer, 1)
        assert isinstance(writer.failed, FileNotFoundError)
        writer.close()
    (warning,) = caught
    assert committed_steps(re.search(r"a copy is at (.*)\)", str(warning.message))[1]) == 1


def test_a_writer_whose_path_was_taken_follows_its_own_file(tmp_path):
    first = JournalWriter(tmp_path / "run.h5", HEADER)
    write_journal(tmp_path / "run.h5", steps=3)
    write_step(first, 0)
    first.close()
    assert (first.failed, first.path) == (None, tmp_path / "run.h5.1")
    assert (committed_steps(tmp_path / "run.h5.1"), committed_steps(tmp_path / "run.h5")) == (1, 3)


def test_a_writer_whose_file_was_moved_elsewhere_finishes_it_and_says_so(tmp_path):
    writer = JournalWriter(tmp_path / "run.h5", HEADER)
    (tmp_path / "run.h5").rename(tmp_path / "kept.h5")
    write_step(writer, 0)
    with pytest.warns(RuntimeWarning, match="was moved"):
        writer.close()
    assert writer.failed
    assert committed_steps(tmp_path / "kept.h5") == 1
