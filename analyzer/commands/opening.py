"""Opens the traces named on the command line, with progress on a terminal."""

from collections.abc import Sequence

from analyzer.reading.run import Run
from recorder.tracefile.progress import progress_bar


def open_run(paths: Sequence[str]) -> Run:
    with progress_bar("reading the journal") as progress:
        return Run(paths, progress)
