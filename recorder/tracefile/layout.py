"""Where each column of the schema lies in a sealed file."""

import math
from typing import Any, Final, NamedTuple

import numpy as np

from recorder.tracefile.schema import BYTES, INDEX_TABLES, RUN_TABLES, STEP_TABLES

ZSTD_FILTER: Final = 32015
SHUFFLE_FILTER: Final = 2

# "about" is JSON: the run's header, the damage found in the journal, and whether the writer closed it.
TABLES: Final = {**STEP_TABLES, **RUN_TABLES, **INDEX_TABLES, "about": BYTES}


class Dataset(NamedTuple):
    """Columns of a table that are stored together. A dataset for every column would cost tens of KB a file."""

    name: str
    columns: tuple[str, ...]
    dtype: np.dtype[Any]  # of an element
    row_shape: tuple[int, ...]  # () if one compound element holds all the columns, otherwise an element for each
    shuffled: bool

    @property
    def row_size(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)

    def corner(self, row: int) -> tuple[int, ...]:
        """The coordinates of a row's first element."""
        return (row, 0) if self.row_shape else (row,)


def _compound(name: str, table: str, columns: tuple[str, ...], *, shuffled: bool) -> Dataset:
    return Dataset(name, columns, np.dtype([(column, TABLES[table][column]) for column in columns]), (), shuffled)


def _datasets(table: str) -> tuple[Dataset, ...]:
    columns = TABLES[table].names or ()
    if table != "summaries":
        return (_compound(table, table, columns, shuffled=TABLES[table] != BYTES),)
    # A search for nan reads only the counts. In the other two a row stays together (in each byte plane, if shuffled),
    # so that zstd finds a summary that is repeated, as a parameter's is in the next step.
    numbers = tuple(column for column in columns if TABLES[table][column].kind == "f")
    counts = tuple(column for column in columns if TABLES[table][column].kind == "i")
    return (
        _compound("summaries", table, counts, shuffled=True),
        _compound("summary_fingerprints", table, ("fingerprint",), shuffled=False),
        Dataset("summary_numbers", numbers, np.dtype("<f8"), (len(numbers),), shuffled=True),
    )


DATASETS: Final = {table: _datasets(table) for table in TABLES}
