"""Writes the HDF5 side of a trace: the journal's preamble, and the sealed tables."""

import contextlib
import functools
import io
from collections.abc import Iterator
from io import FileIO
from typing import Any, Final

import h5py
import numpy as np
import zstandard
from numpy.typing import NDArray

from recorder.tracefile import files
from recorder.tracefile.layout import DATASETS, TABLES, ZSTD_FILTER, Dataset
from recorder.tracefile.schema import FORMAT_NAME, FORMAT_VERSION

_CHUNK_BYTES: Final = 2 << 20
_LEVEL: Final = 3
# In the bytes of floats, a short match is chance and costs more than it saves.
_NUMBER_SETTINGS: Final = zstandard.ZstdCompressionParameters.from_level(_LEVEL, min_match=7, write_checksum=True)
_LIBVER: Final = ("v110", "v110")  # the oldest HDF5 format whose metadata all has checksums


def _label(file: h5py.File, state: str, version: int) -> None:
    # Fixed-length strings: the heap that holds the others has no checksum.
    file.attrs["format"] = np.bytes_(FORMAT_NAME)
    file.attrs["version"] = np.int64(version)
    file.attrs["state"] = np.bytes_(state)


@functools.cache
def preamble() -> bytes:
    """A complete HDF5 file, which HDF5 still opens with any bytes after it."""
    image = io.BytesIO()
    with h5py.File(image, "w", libver=_LIBVER) as file:
        _label(file, "unsealed", FORMAT_VERSION)
        file.attrs["help"] = np.bytes_("A journal follows this file's end. `nananalyze repair` turns it into tables.")
    return image.getvalue()


class _PatientFile:
    """Keeps a failed write from HDF5, which would crash the process, until it can be raised outside."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._error: OSError | None = None
        self.seek, self.tell, self.read, self.readinto = file.seek, file.tell, file.read, file.readinto
        self.flush = file.flush

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            if not self._error:
                files.write_all(self._file, view)
        except OSError as error:
            self._error = error.with_traceback(None)  # which would hold a view of HDF5's memory
        return len(view)

    def truncate(self, size: int) -> int:
        try:
            self._file.truncate(size)
        except OSError as error:
            self._error = self._error or error
        return size

    def check(self) -> None:
        if self._error:
            raise self._error


class TableWriter:
    """Takes the packed rows of any table, and holds about one chunk of each in memory."""

    def __init__(self, file: h5py.File, output: _PatientFile) -> None:
        self._file = file
        self._output = output
        self._compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
        self._number_compressor = zstandard.ZstdCompressor(compression_params=_NUMBER_SETTINGS)
        self._pending = {table: bytearray() for table in TABLES}
        self._chunk_rows = {table: _CHUNK_BYTES // dtype.itemsize for table, dtype in TABLES.items()}
        self._chunk_bytes = {table: self._chunk_rows[table] * dtype.itemsize for table, dtype in TABLES.items()}
        self._stored: dict[str, h5py.Dataset] = {}
        self._rows = dict.fromkeys(TABLES, 0)

    def append(self, table: str, rows: bytes | memoryview) -> None:
        pending, size = self._pending[table], self._chunk_bytes[table]
        pending += rows
        while len(pending) > size:
            self._write_chunk(table, pending[:size], last=False)
            del pending[:size]

    def finish(self) -> None:
        for table, pending in self._pending.items():
            self._write_chunk(table, pending, last=True)

    def _write_chunk(self, table: str, packed: bytearray, *, last: bool) -> None:
        rows = np.frombuffer(packed, TABLES[table])
        start = self._rows[table]
        self._rows[table] = start + len(rows)
        for dataset in DATASETS[table]:
            if start:
                self._stored[dataset.name].id.set_extent((self._rows[table], *dataset.row_shape))
            else:
                self._stored[dataset.name] = self._create(dataset, len(rows), growing=not last)
            if len(rows):
                chunk = self._encode(dataset, rows, self._chunk_rows[table] if start else len(rows))
                self._stored[dataset.name].id.write_direct_chunk(dataset.corner(start), chunk)
        self._output.check()

    def _create(self, dataset: Dataset, rows: int, *, growing: bool) -> h5py.Dataset:
        shape = (rows, *dataset.row_shape)
        if not rows:
            return self._file.create_dataset(dataset.name, shape, dataset.dtype, track_times=False)
        return self._file.create_dataset(
            dataset.name,
            shape,
            dataset.dtype,
            chunks=shape,
            maxshape=(None, *dataset.row_shape) if growing else shape,  # a table of one chunk needs no chunk index
            shuffle=dataset.shuffled,
            compression=ZSTD_FILTER,
            allow_unknown_filter=True,
            track_times=False,
        )

    def _encode(self, dataset: Dataset, rows: NDArray[np.void], chunk_rows: int) -> bytes:
        """Do what HDF5's filters would, so that writing needs no plugin."""
        elements = np.zeros((chunk_rows, *dataset.row_shape), dataset.dtype)
        if dataset.dtype == rows.dtype:
            elements.view(np.uint8)[: rows.nbytes] = rows.view(np.uint8)
        else:
            for index, column in enumerate(dataset.columns):
                (elements[:, index] if dataset.row_shape else elements[column])[: len(rows)] = rows[column]
        data = elements.reshape(-1).view(np.uint8)
        if not dataset.shuffled:
            return self._compressor.compress(data.data)
        planes = np.ascontiguousarray(data.reshape(-1, dataset.dtype.itemsize).T)
        if not dataset.row_shape:
            return self._compressor.compress(planes.reshape(-1).data)
        # Ending a block after each byte plane gives exponents and mantissas entropy codes of their own.
        stream = self._number_compressor.compressobj(planes.size)
        blocks = [stream.compress(plane.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes]
        return b"".join((*blocks, stream.flush()))


@contextlib.contextmanager
def writing_tables(output: FileIO, version: int) -> Iterator[TableWriter]:
    patient = _PatientFile(output)
    with h5py.File(patient, "w", libver=_LIBVER) as file:
        _label(file, "sealed", version)
        writer = TableWriter(file, patient)
        yield writer
        writer.finish()
    patient.check()
