"""What a reader accepts. Traces get attached to bug reports, so their claims are checked before memory is spent."""

from typing import Final

from recorder.tracefile.errors import TraceError
from recorder.tracefile.schema import FORMAT_VERSION

MAX_CHUNK_BYTES: Final = 16 << 20
MAX_HEADER_BYTES: Final = 16 << 20
MAX_DAMAGE_SENTENCES: Final = 100
FREE_TABLE_BYTES: Final = 1 << 30
MAX_TABLE_EXPANSION: Final = 4096

# A saved tensor may be all zeros, so only zstd's own best ratio bounds these tables.
TENSOR_TABLES: Final = ("note_data", "run_note_data")
MAX_ZSTD_EXPANSION: Final = 32768


class DamageError(Exception):
    """A file contradicts itself. The message is a clause; whoever knows the file's name makes it a TraceError."""


def check_version(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise TraceError(
            f"{name} has trace format {version}, but this nananalyze reads up to {FORMAT_VERSION}: upgrade nananalyze"
        )
    if version < 1:
        raise DamageError(f"it claims trace format {version}")


def check_sizes(table_bytes: int, tensor_bytes: int, file_size: int) -> None:
    if (
        table_bytes > FREE_TABLE_BYTES + MAX_TABLE_EXPANSION * file_size
        or tensor_bytes > MAX_ZSTD_EXPANSION * file_size
    ):
        total = table_bytes + tensor_bytes
        raise DamageError(f"it declares {total:,} bytes of tables, over the limit for a file of {file_size:,} bytes")
