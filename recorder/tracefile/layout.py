"""Where each column of the schema lies in a sealed file."""

from typing import Final, NamedTuple

import numpy as np

from recorder.tracefile.schema import BYTES, INDEX_TABLES, RUN_TABLES, STEP_TABLES

ZSTD_FILTER: Final = 32015
SHUFFLE_FILTER: Final = 2

# "about" is JSON: the run's header, the damage found in the journal, and whether the writer closed it.
TABLES: Final = {**STEP_TABLES, **RUN_TABLES, **INDEX_TABLES, "about": BYTES}


class Dataset(NamedTuple):
    """Adjacent columns of a table, stored as one compound dataset. One per column would cost 70 KB a file."""

    name: str
    dtype: np.dtype[np.void]
    offset: int  # of its first column in the table's row
    shuffled: bool


def _dataset(name: str, table: str, first: int, stop: int | None, *, shuffled: bool) -> Dataset:
    columns = TABLES[table].descr
    return Dataset(name, np.dtype(columns[first:stop]), np.dtype(columns[:first]).itemsize, shuffled)


def _datasets(table: str) -> tuple[Dataset, ...]:
    if table != "summaries":
        return (_dataset(table, table, 0, None, shuffled=TABLES[table] != BYTES),)
    # A search for nan reads only the counts. The statistics stay row by row, so that a repeated summary is one match.
    return (
        _dataset("summaries", table, 0, 5, shuffled=True),
        _dataset("summary_statistics", table, 5, None, shuffled=False),
    )


DATASETS: Final = {table: _datasets(table) for table in TABLES}
