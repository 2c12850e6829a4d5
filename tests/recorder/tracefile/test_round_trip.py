import tracemalloc

import h5py
import numpy as np
import pytest

from recorder.tracefile.errors import TraceError
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.layout import DATASETS
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import NO_ROW, STEP_TABLES, StepFlag
from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import (
    HEADER,
    committed_steps,
    contents,
    packed,
    part,
    read_steps,
    run_python,
    step_rows,
)


def test_both_states_hold_what_was_written(journal):
    written = journal.read_bytes()
    with TraceFile(journal) as trace:
        assert (trace.state, trace.closed, trace.format) == ("unsealed", True, 2)
        assert packed(trace, "run_notes").tolist() == [(1, NO_ROW, 11, 4)]
        assert trace.column("run_note_text", "byte").tobytes() == b'{"note": 1}'
        assert trace.column("run_note_data", "byte").tobytes() == b"data"
    assert committed_steps(journal) == 3
    assert journal.read_bytes() == written
    before = contents(journal)

    seal(journal)

    with TraceFile(journal) as trace:
        assert trace.state == "sealed"
    assert contents(journal) == before
    assert list(journal.parent.iterdir()) == [journal]


def test_plain_h5py_opens_a_journal_and_learns_what_it_is(journal):
    with h5py.File(journal) as file:
        assert (file.attrs["format"], file.attrs["version"], file.attrs["state"]) == (b"nananalyze", 2, b"unsealed")


def test_strings_keep_their_ids_and_every_character(tmp_path):
    strings = {900: "caf\u00e9 \U0001f600", 3: "lone \udc80 \ud800", 2**32 - 1: "nul \0 \n", 4: ""}
    writer = JournalWriter(tmp_path / "run.h5", HEADER)
    writer.write_strings(list(strings.items()))
    writer.close()
    with TraceFile(writer.path) as trace:
        assert {number: trace.text(number) for number in strings} == strings
        assert trace.rows("strings") == len(strings)
        assert trace.text(0) == ""
        with pytest.raises(KeyError):
            trace.text(5)


def test_steps_may_be_sparse_empty_or_unfinished(tmp_path):
    writer = JournalWriter(tmp_path / "run.h5", HEADER)
    writer.commit(4, StepFlag.RAISED)
    writer.write_rows(7, part(7, 0))
    writer.write_rows(2**40, part(9, 0))
    writer.commit(2**40, StepFlag.TAIL)
    writer.close()
    with TraceFile(writer.path) as trace:
        assert trace.damage == []
        assert read_steps(trace) == {
            4: (StepFlag.COMMITTED | StepFlag.RAISED, step_rows(4, parts=0)),
            7: (0, step_rows(7, parts=1)),
            2**40: (StepFlag.COMMITTED | StepFlag.TAIL, step_rows(9, parts=1)),
        }


@pytest.mark.parametrize("table", ["ops", "summaries", "note_data"])
def test_slices_across_chunks_match_numpy_and_stock_hdf5(tmp_path, table):
    import hdf5plugin  # noqa: F401

    dtype, random = STEP_TABLES[table], np.random.default_rng(0)
    rows = np.frombuffer(random.bytes(9_000_000 // dtype.itemsize * dtype.itemsize), dtype)
    writer = JournalWriter(tmp_path / "run.h5", HEADER)
    for piece in np.array_split(rows, 7):
        writer.write_rows(0, {table: piece.tobytes()})
    writer.close()
    seal(writer.path)
    with TraceFile(writer.path) as trace, h5py.File(writer.path) as stock:
        chunk = stock[table].chunks[0]
        assert len(rows) > 2 * chunk
        slices = [(0, None), (chunk - 1, chunk + 1), (chunk, 2 * chunk), (5, 5), (9, 3), (len(rows) - 2, 10**12)]
        for name in dtype.names:
            for start, stop in slices:
                assert trace.column(table, name, start, stop).tobytes() == rows[name][start:stop].tobytes()
        for dataset in DATASETS[table]:
            stored = stock[dataset.name][:]
            for index, name in enumerate(dataset.columns):
                assert (stored[:, index] if stored.ndim == 2 else stored[name]).tobytes() == rows[name].tobytes()


def test_changing_a_column_does_not_change_the_next_read(sealed):
    with TraceFile(sealed) as trace:
        trace.column("run_note_data", "byte")[:] = 0
        assert trace.column("run_note_data", "byte").tobytes() == b"data"


def test_memory_is_bounded_for_a_trace_and_a_frame_of_any_size(tmp_path):
    writer = JournalWriter(tmp_path / "run.h5", HEADER)
    writer.write_rows(0, {"note_data": bytes(200 << 20)})
    writer.close()
    tracemalloc.start()
    try:
        seal(writer.path)
        sealing_peak = tracemalloc.get_traced_memory()[1]
        with TraceFile(writer.path) as trace:
            for start in range(0, 200 << 20, 1 << 20):
                assert trace.column("note_data", "byte", start, start + 1).tolist() == [0]
        reading_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sealing_peak < 32 << 20
    assert reading_peak < 100 << 20


def test_sealing_elsewhere_leaves_the_journal_and_reports_progress(journal):
    written, reports = journal.read_bytes(), []
    seal(journal, journal.with_name("sealed.h5"), lambda done, total: reports.append((done, total)))
    assert journal.read_bytes() == written
    assert committed_steps(journal.with_name("sealed.h5")) == 3
    assert len(reports) > 3
    assert reports == sorted(reports)
    assert reports[-1] == (len(written), len(written))


def test_sealing_twice_says_so(sealed):
    with pytest.raises(TraceError, match="already sealed"):
        seal(sealed)


def test_a_reader_needs_no_torch_or_plugin_and_may_be_left_open(journal):
    code = """
        import sys
        from recorder.tracefile.reader import TraceFile
        trace = TraceFile(sys.argv[1])
        print(trace.text(1), sorted({"torch", "hdf5plugin"} & set(sys.modules)))
    """
    assert run_python(code, journal) == ("name 0 []\n", "")
