"""Files that are no trace, and traces that ask for other files or for absurd amounts of memory."""

import os
import shutil
import struct
import zlib

import h5py
import numpy as np
import pytest
import zstandard

from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import HEADER_SIZE, SECTION_SIZES, FrameKind, pack_frame
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import BYTES, STEP_TABLES
from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import contents, list_frames, run_python

ZSTD = {"compression": 32015, "allow_unknown_filter": True}


def edit(path):
    return h5py.File(path, "r+", libver="v110")


def other_hdf5(path, libver, label):
    with h5py.File(path, "w", libver=libver) as file:
        file["weights"] = np.ones(3)
        file.attrs["format"] = label


@pytest.mark.parametrize("use", [TraceFile, seal])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "is a folder"),
        (os.mkfifo, "is not a regular file"),
        (lambda path: path.write_text("loss: nan\n"), "is not a nananalyze trace: it is not an HDF5 file"),
        (lambda path: other_hdf5(path, "earliest", "keras"), "some other HDF5 file"),
        (lambda path: other_hdf5(path, "latest", "keras"), "some other HDF5 file"),
        (lambda path: other_hdf5(path, "latest", [1, 2]), "some other HDF5 file"),
    ],
)
def test_what_is_no_trace_gets_one_line_with_the_cause(tmp_path, use, make, cause):
    path = tmp_path / "two\nlines.h5"
    make(path)
    with pytest.raises(TraceError, match=cause) as caught:
        use(path)
    assert "\n" not in str(caught.value)
    assert "lines.h5" in str(caught.value)


def test_a_newer_sealed_format_asks_for_an_upgrade(sealed):
    with edit(sealed) as file:
        file.attrs["version"] = 3
        del file["ops"]
    with pytest.raises(TraceError, match=r"has trace format 3, .* upgrade"):
        TraceFile(sealed)


@pytest.mark.parametrize("use", [TraceFile, seal])
def test_a_newer_journal_asks_for_an_upgrade(journal, use):
    data = bytearray(journal.read_bytes())
    for frame in list_frames(journal):
        struct.pack_into("<H", data, frame.offset + 8, 3)
        struct.pack_into("<I", data, frame.start - 4, zlib.crc32(data[frame.offset : frame.offset + HEADER_SIZE - 4]))
    journal.write_bytes(data)
    with pytest.raises(TraceError, match=r"has trace format 3, .* upgrade"):
        use(journal)
    assert journal.read_bytes() == data


def external_link(file, other):
    file["note_data"] = h5py.ExternalLink(other, "note_data")


def link_through_a_link(file, other):
    file["elsewhere"] = h5py.ExternalLink(other, "/")
    file["note_data"] = h5py.SoftLink("/elsewhere/note_data")


def external_storage(file, other):
    file.create_dataset("note_data", (4,), BYTES, external=[(other, 0, 4)])


def virtual_dataset(file, other):
    layout = h5py.VirtualLayout((4,), BYTES)
    layout[:] = h5py.VirtualSource(other, "note_data", (4,), BYTES)
    file.create_virtual_dataset("note_data", layout)


def foreign_filter(file, other):
    file.create_dataset("note_data", (4,), BYTES, compression=40000, allow_unknown_filter=True)


def no_checksums(file, other):
    file.create_dataset("note_data", data=np.zeros(4, BYTES))


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (external_link, "is refused: .* is a link"),
        (link_through_a_link, "is refused: .* is a link"),
        (external_storage, "is refused: .* in other files"),
        (virtual_dataset, "is refused: .* in other files"),
        (foreign_filter, r"is refused: .* filters \[40000\]"),
        (no_checksums, "is refused: .* checksummed"),
        (lambda file, other: None, "is damaged: it has no table `note_data`"),
        (lambda file, other: file.create_group("note_data"), "is damaged"),
        (lambda file, other: file.create_dataset("note_data", (4,), "f4", **ZSTD), "is damaged: .* wrong columns"),
        (lambda file, other: file.create_dataset("note_data", (2, 2), BYTES, **ZSTD), "is damaged: .* wrong columns"),
        (lambda file, other: file.create_dataset("note_data", (99,), BYTES, **ZSTD), "is damaged: .* do not add up"),
    ],
)
def test_a_table_must_be_the_formats_own(sealed, replace, cause):
    other = shutil.copy(sealed, sealed.with_name("other.h5"))
    with edit(sealed) as file:
        del file["note_data"]
        replace(file, str(other))
    with pytest.raises(TraceError, match=cause):
        TraceFile(sealed)


def test_a_missing_chunk_is_damage_and_not_zeros(sealed):
    with edit(sealed) as file:
        del file["run_note_data"]
        file.create_dataset("run_note_data", (4,), BYTES, **ZSTD)
    with pytest.raises(TraceError, match="is damaged: chunk 0"):
        contents(sealed)


def test_absurd_sizes_are_refused_under_a_memory_cap(journal, tmp_path):
    bomb = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj(1 << 29)
    bomb = b"".join([*(bomb.compress(bytes(1 << 20)) for _ in range(1 << 9)), bomb.flush()])
    expected = {}

    def sealed_with(table, rows, chunk_rows, cause, chunk=None):
        path = tmp_path / f"{len(expected)}.h5"
        seal(journal, path)
        with edit(path) as file:
            del file[table]
            dataset = file.create_dataset(table, (rows,), BYTES, chunks=(chunk_rows,), **ZSTD)
            if chunk:
                dataset.id.write_direct_chunk((0,), chunk)
        expected[path] = cause

    def journal_with(kind, sizes, cause):
        path, last = tmp_path / f"{len(expected)}.h5", list_frames(journal)[-1]
        prefix = SECTION_SIZES[kind].pack(*sizes)
        place = (last.journal, last.offset, last.sequence, 9, 0)
        frame = pack_frame(kind, 0, *place, zstandard.compress(prefix), len(prefix) + sum(sizes))
        path.write_bytes(journal.read_bytes()[: last.offset] + frame)
        expected[path] = cause

    sealed_with("string_text", 1 << 35, 1 << 24, "bytes of tables, over the limit")
    sealed_with("run_note_data", 1 << 35, 1 << 24, "bytes of tables, over the limit")
    sealed_with("run_note_data", 1 << 60, 1024, "over the limit")
    sealed_with("run_note_data", 1 << 20, 1, "more chunks")
    sealed_with("run_note_text", 1 << 29, 1 << 29, "chunks over the limit", bomb)
    sealed_with("run_note_text", 1 << 20, 1 << 20, "is unreadable", bomb)
    sealed_with("run_note_text", 1 << 29, 1 << 20, "not enough memory")
    sealed_with("about", 1 << 29, 1 << 20, "declares a header")
    journal_with(FrameKind.ROWS, [dtype.itemsize << 40 for dtype in STEP_TABLES.values()], "over the limit")
    journal_with(FrameKind.NOTE, [0, 0, 1 << 40], "over the limit")
    journal_with(FrameKind.HEADER, [1 << 29], "over the limit")
    code = """
        import resource, sys
        from recorder.tracefile.errors import TraceError
        from recorder.tracefile.reader import TraceFile
        if sys.platform == "linux":
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
        for path in sys.argv[1:]:
            try:
                TraceFile(path).column("run_note_text", "byte")
            except TraceError as error:
                print(error)
    """
    output, _ = run_python(code, *expected)
    for line, cause in zip(output.splitlines(), expected.values(), strict=True):
        assert cause in line
