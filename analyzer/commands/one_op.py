"""What `show` and `replay` share: choosing the op, and writing files."""

from collections.abc import Sequence
from pathlib import Path

import click

from analyzer.errors import AnalysisError

target_argument = click.argument("words", metavar="TRACE... [OP]", nargs=-1, required=True)
op_option = click.option(
    "--op", "op_id", metavar="STEP:INDEX", help="The op, as `ops` lists it; by default the culprit."
)
force_option = click.option("--force", is_flag=True, help="Overwrite files that exist.")


def paths_and_op(words: Sequence[str], op_id: str | None) -> tuple[Sequence[str], str | None]:
    """The last word is an op id if it cannot be a trace."""
    last = words[-1]
    if op_id is None and len(words) > 1 and not (Path(last).exists() or last.endswith(".h5") or "*" in last):
        return words[:-1], last
    return words, op_id


def check_writable(files: Sequence[Path], traces: Sequence[str | Path], force: bool) -> None:
    for file in files:
        if not file.parent.is_dir():
            raise AnalysisError(f"cannot write {file}: there is no folder {file.parent}")
        if file.exists() and any(file.samefile(trace) for trace in traces):
            raise AnalysisError(f"{file} is the trace itself; choose another name")
        if file.exists() and not force:
            raise AnalysisError(f"{file} exists; --force overwrites it")
