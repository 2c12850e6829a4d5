"""Opens the HDF5 datasets of a sealed trace, trusting nothing, and decodes their chunks."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import IO, Any, Final, NamedTuple

import h5py
import numpy as np
import zstandard
from numpy.typing import NDArray

from recorder.tracefile import files, limits
from recorder.tracefile.errors import ForeignFileError, TraceError
from recorder.tracefile.layout import DATASETS, SHUFFLE_FILTER, ZSTD_FILTER, Dataset
from recorder.tracefile.limits import DamageError
from recorder.tracefile.schema import FORMAT_NAME

_SIGNATURE: Final = b"\x89HDF\r\n\x1a\n"
_HDF5_ERRORS: Final = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what can go wrong in reading into one line that names the file."""
    try:
        yield
    except DamageError as error:
        raise TraceError(f"{name} is damaged: {error}") from error
    except zstandard.ZstdError as error:
        raise TraceError(f"{name} is damaged: {files.reason(error)}") from error
    except MemoryError as error:
        raise TraceError(f"there is not enough memory to read {name}") from error
    except OSError as error:
        raise TraceError(f"cannot read {name}: {files.reason(error)}") from error


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamageError("its header is not JSON") from error
    if not isinstance(parsed, dict):
        raise DamageError("its header is not a JSON object")
    return parsed


class _Stored(NamedTuple):
    id: h5py.h5d.DatasetID
    rows: int
    chunk_rows: int


class SealedFile:
    """HDF5 only finds the chunks. It never runs a filter, follows a link or converts data."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name = name
        self._size = file.seek(0, os.SEEK_END)
        self._stored: dict[str, _Stored] = {}
        self._decompressor = zstandard.ZstdDecompressor()
        self._check_superblock(file)
        try:
            with contextlib.ExitStack() as on_failure:
                self._file = on_failure.enter_context(h5py.File(file, "r"))
                self.version = self._check_labels()
                self._stored = {part.name: self._open(part) for parts in DATASETS.values() for part in parts}
                self._check_sizes()
                on_failure.pop_all()
        except _HDF5_ERRORS as error:
            detail = files.reason(error).strip("'").replace("Unable to synchronously", "HDF5 cannot")
            raise DamageError(f"its structure is unreadable: {detail}") from error

    def close(self) -> None:
        self._file.close()

    def rows(self, dataset: Dataset) -> int:
        return self._stored[dataset.name].rows

    def chunk_rows(self, dataset: Dataset) -> int:
        return self._stored[dataset.name].chunk_rows

    def chunk(self, dataset: Dataset, index: int) -> NDArray[np.uint8]:
        """A chunk's bytes, indexed by row, element and byte. The last chunk is padded."""
        stored = self._stored[dataset.name]
        size = stored.chunk_rows * dataset.row_size
        buffer = np.empty(size + size // 128 + 1024, np.uint8)  # zstd's worst case; h5py refuses a larger chunk
        try:
            skipped_filters, packed = stored.id.read_direct_chunk(dataset.corner(index * stored.chunk_rows), out=buffer)
            frame = zstandard.get_frame_parameters(packed)
            if skipped_filters or not frame.has_checksum or frame.content_size != size:
                raise ValueError("not the frame that a chunk should hold")
            data = np.frombuffer(self._decompressor.decompress(packed), np.uint8)
        except (*_HDF5_ERRORS, zstandard.ZstdError) as error:
            advice = "" if dataset.name in ("about", "steps") else "; `nananalyze repair` salvages the rest"
            raise DamageError(f"chunk {index} of its table `{dataset.name}` is unreadable{advice}") from error
        if dataset.shuffled:
            return data.reshape(dataset.dtype.itemsize, stored.chunk_rows, -1).transpose(1, 2, 0)
        return data.reshape(stored.chunk_rows, -1, dataset.dtype.itemsize)

    def _check_superblock(self, file: IO[bytes]) -> None:
        file.seek(0)
        start = file.read(48)
        if not _SIGNATURE.startswith(start[:8]):
            raise TraceError(f"{self._name} is not a nananalyze trace: it is not an HDF5 file")
        if len(start) < 48:
            raise TraceError(f"{self._name} is truncated: it has only {len(start)} bytes")
        if start[8:11] != b"\x03\x08\x08":  # older superblocks come with metadata that has no checksums
            raise ForeignFileError(f"{self._name} is not a nananalyze trace: it is some other HDF5 file")
        expected = int.from_bytes(start[28:36], "little")
        if expected > self._size:
            raise TraceError(f"{self._name} is truncated: it has {self._size:,} of its {expected:,} bytes")

    def _label(self, key: str, kind: str) -> Any:
        if key not in self._file.attrs:
            return None
        label = self._file.attrs.get_id(key)
        is_plain = label.shape == () and label.dtype.kind == kind and label.dtype.itemsize <= 64
        return self._file.attrs[key] if is_plain else None

    def _check_labels(self) -> int:
        if self._label("format", "S") != FORMAT_NAME.encode():
            raise ForeignFileError(f"{self._name} is not a nananalyze trace: it is some other HDF5 file")
        version = int(self._label("version", "i") or 0)
        limits.check_version(self._name, version)
        if self._label("state", "S") != b"sealed":
            raise TraceError(f"{self._name} is truncated or damaged: it has neither tables nor a journal")
        return version

    def _refuse(self, dataset: Dataset, problem: str) -> TraceError:
        return TraceError(f"{self._name} is refused: its table `{dataset.name}` {problem}")

    def _open(self, dataset: Dataset) -> _Stored:
        key, links = dataset.name.encode(), self._file.id.links
        if not links.exists(key):
            raise DamageError(f"it has no table `{dataset.name}`")
        if links.get_info(key).type != h5py.h5l.TYPE_HARD:
            raise self._refuse(dataset, "is a link, which could lead to another file")
        stored = h5py.h5d.open(self._file.id, key)
        options = stored.get_create_plist()
        # Before anything asks for the shape, for which HDF5 may open a virtual dataset's sources.
        if options.get_layout() == h5py.h5d.VIRTUAL or options.get_external_count():
            raise self._refuse(dataset, "keeps its data in other files")
        filters = [options.get_filter(index)[0] for index in range(options.get_nfilters())]
        if filters and filters != [SHUFFLE_FILTER] * dataset.shuffled + [ZSTD_FILTER]:
            raise self._refuse(dataset, f"uses the HDF5 filters {filters}, which are not the format's")
        shape = stored.shape
        if not shape or shape[1:] != dataset.row_shape or stored.dtype != dataset.dtype:
            raise DamageError(f"its table `{dataset.name}` has the wrong columns")
        if not shape[0]:
            return _Stored(stored, 0, 1)
        if not filters:
            raise self._refuse(dataset, "is not stored in checksummed chunks")
        chunk_rows, *row_shape = options.get_chunk()
        if tuple(row_shape) != dataset.row_shape:
            raise self._refuse(dataset, "has chunks that split its rows")
        if not 0 < chunk_rows * dataset.row_size <= limits.MAX_CHUNK_BYTES:
            raise self._refuse(dataset, f"has chunks over the limit of {limits.MAX_CHUNK_BYTES:,} bytes")
        if shape[0] > chunk_rows * self._size:
            raise self._refuse(dataset, "declares more chunks than the file has bytes, which is over the limit")
        return _Stored(stored, shape[0], chunk_rows)

    def _check_sizes(self) -> None:
        sizes = {part.name: self.rows(part) * part.row_size for parts in DATASETS.values() for part in parts}
        tensor_bytes = sum(sizes[table] for table in limits.TENSOR_TABLES)
        limits.check_sizes(sum(sizes.values()) - tensor_bytes, tensor_bytes, self._size)
        for table, parts in DATASETS.items():
            if len({self.rows(part) for part in parts}) > 1:
                raise DamageError(f"the columns of its table `{table}` differ in length")
