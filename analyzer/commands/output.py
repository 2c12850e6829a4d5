"""Writes a picture or a report, and never over a trace by accident."""

from collections.abc import Collection
from pathlib import Path

import click

from analyzer.errors import AnalysisError

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

force_option = click.option("--force", is_flag=True, help="Replace the output file even if it is a trace.")


def check_output(path: Path, suffixes: Collection[str], force: bool) -> None:
    """Fails before any work is done."""
    if path.suffix.lower() not in suffixes:
        raise AnalysisError(f"unknown output format for `{path}`; give -o a name that ends in {', '.join(suffixes)}")
    if not path.parent.is_dir():
        raise AnalysisError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file() and not force:
        with path.open("rb") as file:
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                raise AnalysisError(f"{path} is a trace; give -o another name, or --force to replace it")
