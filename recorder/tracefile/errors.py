"""Errors that the user can act on."""


class TraceError(Exception):
    """A trace cannot be read or written. The message is one line that names the cause."""


class ForeignFileError(TraceError):
    """A sound HDF5 file that is no trace, such as a dataset or a checkpoint."""
