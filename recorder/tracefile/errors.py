"""Errors that the user can act on."""


class TraceError(Exception):
    """A trace cannot be read or written. The message is one line that names the cause."""
