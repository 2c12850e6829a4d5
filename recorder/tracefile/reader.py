"""The one way to read a trace: as columns, whichever state the file is in."""

import contextlib
import functools
import itertools
import os
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorder.tracefile import files, limits
from recorder.tracefile.datasets import SealedFile, parse_object, reading
from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import Frame, first_frame
from recorder.tracefile.layout import DATASETS, Dataset
from recorder.tracefile.limits import DamageError
from recorder.tracefile.schema import NO_TEXT, STEP_TABLES
from recorder.tracefile.seal import Progress, seal_into

_CACHE_BYTES: Final = 64 << 20


class BadChunk(NamedTuple):
    table: str
    column: str  # one of those that it holds
    start: int
    stop: int


class _Column(NamedTuple):
    dataset: Dataset
    dtype: np.dtype[Any]
    element: int
    bytes_in_element: slice


def _locate(dataset: Dataset, name: str) -> _Column:
    if dataset.dtype.fields is None:
        return _Column(dataset, dataset.dtype, dataset.columns.index(name), slice(None))
    dtype, offset = dataset.dtype.fields[name][:2]
    return _Column(dataset, dtype, 0, slice(offset, offset + dtype.itemsize))


_COLUMNS: Final = {
    (table, name): _locate(dataset, name)
    for table, datasets in DATASETS.items()
    for dataset in datasets
    for name in dataset.columns
}


class TraceFile:
    """An open trace. An unsealed one is sealed into a temporary file; the user's file is never changed.

    `damage` lists what the journal had lost, `closed` says whether the recorder got to close it, and `sealed`
    whether the file itself holds tables.
    """

    def __init__(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        self.path = Path(os.path.expanduser(path))
        self._name = files.shown(self.path)
        self._cache: OrderedDict[tuple[str, int], NDArray[np.uint8]] = OrderedDict()
        self._cached_bytes = 0
        self.cache_limit = _CACHE_BYTES
        with contextlib.ExitStack() as resources, reading(self._name):
            file = resources.enter_context(files.open_trace(self.path))
            first = first_frame(file)
            self.sealed = first is None
            if first:
                file = self._seal_aside(file, first, resources, progress)
            self._file = resources.enter_context(contextlib.closing(SealedFile(file, self._name)))
            self.format = self._file.version
            self.header, self.damage, self.closed = self._read_about()
            self._check_steps()
            # HDF5 must not outlive the interpreter while it holds a Python file.
            self._release = weakref.finalize(self, resources.pop_all().close)

    def __enter__(self) -> "TraceFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._release()
        self._cache.clear()

    @property
    def state(self) -> Literal["sealed", "unsealed", "damaged"]:
        return "damaged" if self.damage else "sealed" if self.sealed else "unsealed"

    def rows(self, table: str) -> int:
        return self._file.rows(DATASETS[table][0])

    def column(self, table: str, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A new array of the rows `[start:stop]`."""
        dataset, dtype, element, bytes_in_element = _COLUMNS[table, name]
        start, stop, _ = slice(start, stop).indices(self._file.rows(dataset))
        chunk_rows = self._file.chunk_rows(dataset)
        try:
            result = np.empty((max(stop - start, 0), dtype.itemsize), np.uint8)
            position = start
            while position < stop:
                index, first = divmod(position, chunk_rows)
                source = self._chunk(dataset, index)[first : first + stop - position, element, bytes_in_element]
                _copy_rows(source, result[position - start : position - start + len(source)])
                position += len(source)
        except (DamageError, MemoryError):
            with reading(self._name):  # entered only now, as it would double the cost of a small slice
                raise
        return result.view(dtype).reshape(-1)

    def text(self, string_id: int) -> str:
        """Raises KeyError for a string that the trace has lost."""
        if string_id == NO_TEXT:
            return ""
        packed = self.column("string_text", "byte", *self._string_spans[string_id]).tobytes()
        try:
            return packed.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            raise TraceError(f"{self._name} is damaged: string {string_id} is not UTF-8") from error

    def verify(self, progress: Progress | None = None) -> None:
        """Check every chunk now, not when it is first read. Raises TraceError at a bad one."""
        for bad in self.bad_chunks(progress):
            self.column(bad.table, bad.column, bad.start, bad.stop)

    def bad_chunks(self, progress: Progress | None = None) -> Iterator[BadChunk]:
        datasets = [(table, dataset) for table, parts in DATASETS.items() for dataset in parts]
        done, total = 0, sum(self._file.rows(dataset) * dataset.row_size for _, dataset in datasets)
        for table, dataset in datasets:
            rows, chunk_rows = self._file.rows(dataset), self._file.chunk_rows(dataset)
            for index, start in enumerate(range(0, rows, chunk_rows)):
                stop = min(start + chunk_rows, rows)
                try:
                    self._file.chunk(dataset, index)
                except DamageError:
                    yield BadChunk(table, dataset.columns[0], start, stop)
                done += (stop - start) * dataset.row_size
                if progress:
                    progress(done, total)

    def _seal_aside(
        self, journal: IO[bytes], first: Frame, resources: contextlib.ExitStack, progress: Progress | None
    ) -> IO[bytes]:
        try:
            output = resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            seal_into(journal, first, output, self._name, progress)
        except OSError as error:
            raise TraceError(
                f"cannot unpack the unsealed trace {self._name} into the temporary folder: {files.reason(error)}"
                " (TMPDIR chooses the folder)"
            ) from error
        return output

    def _read_about(self) -> tuple[dict[str, Any], list[str], bool]:
        if self.rows("about") > 2 * limits.MAX_HEADER_BYTES:
            raise DamageError(f"it declares a header of {self.rows('about'):,} bytes, over the limit")
        match parse_object(self.column("about", "byte").tobytes()):
            case {"header": dict(header), "damage": list(damage), "closed": bool(closed)}:
                return header, [str(sentence) for sentence in damage], closed
        raise DamageError("its header is incomplete")

    def _check_steps(self) -> None:
        for table in STEP_TABLES:
            counts, rows = self.column("steps", table), self.rows(table)
            if ((counts < 0) | (counts > rows)).any() or counts.sum() != rows:
                raise DamageError(f"its steps do not add up to the rows of `{table}`")

    @functools.cached_property
    def _string_spans(self) -> dict[int, tuple[int, int]]:
        bounds = [0, *np.cumsum(self.column("strings", "size"), dtype=np.int64).tolist()]
        if bounds[-1] != self.rows("string_text"):
            raise TraceError(f"{self._name} is damaged: its strings do not add up to their text")
        return dict(zip(self.column("strings", "id").tolist(), itertools.pairwise(bounds), strict=True))

    def _chunk(self, dataset: Dataset, index: int) -> NDArray[np.uint8]:
        key = (dataset.name, index)
        chunk = self._cache.get(key)
        if chunk is not None:
            self._cache.move_to_end(key)
            return chunk
        chunk = self._cache[key] = self._file.chunk(dataset, index)
        self._cached_bytes += chunk.nbytes
        while self._cached_bytes > self.cache_limit:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return chunk


def _copy_rows(source: NDArray[np.uint8], target: NDArray[np.uint8]) -> None:
    """NumPy is several times faster when its inner loop runs along the rows, not along an element's few bytes."""
    if len(source) < 256:
        target[...] = source
    elif source.strides[1] == 1:
        element = f"u{source.shape[1]}"
        target.view(element)[...] = source.view(element)
    else:
        for byte in range(source.shape[1]):
            target[:, byte] = source[:, byte]
