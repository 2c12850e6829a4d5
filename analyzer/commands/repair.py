import os
import shlex
from typing import TYPE_CHECKING

import click

from analyzer.commands.shared import EXIT_COULD_NOT_TELL, traces_argument
from recorder.tracefile.errors import TraceError

if TYPE_CHECKING:
    from rich.text import Text


@click.command("repair")
@traces_argument
@click.option("-o", "--output", metavar="FILE", help="Write the sealed trace here and leave TRACE as it is.")
@click.option("--force", is_flag=True, help="Overwrite the output file if it exists.")
def command(paths: tuple[str, ...], output: str | None, force: bool) -> None:
    """Seal the trace of a killed run, or keep what is readable of a damaged one."""
    from analyzer.render import terminal
    from analyzer.words import printable

    if output is not None and len(paths) > 1:
        raise click.UsageError("--output takes one trace")
    console, failed = terminal.make_console(), False
    for path in paths:  # one rank's ruined file must not keep the others from being repaired
        try:
            terminal.print_lines(console, _repair(path, output, force=force))
        except TraceError as error:
            click.echo(f"error: {printable(str(error))}", err=True)
            failed = True
    if failed:
        raise click.exceptions.Exit(EXIT_COULD_NOT_TELL)
    arguments = shlex.join(os.path.expanduser(path) for path in ([output] if output else paths))
    console.print(terminal.labelled("next", f"nananalyze first-bad {arguments}"))


def _repair(path: str, output: str | None, *, force: bool) -> "list[Text]":
    from analyzer.reading.trace import Trace
    from analyzer.render import terminal
    from analyzer.words import counted
    from recorder.tracefile.progress import progress_bar
    from recorder.tracefile.repair import repair

    if output and not force and os.path.lexists(os.path.expanduser(output)):
        raise TraceError(f"{output} exists; --force overwrites it")
    with progress_bar("repairing") as progress:
        result = repair(path, output, progress)
    with Trace(output or path) as trace:
        holds = f"{counted(trace.op_count, 'op')} in {counted(trace.step_count, 'step')}"
        lines = [terminal.labelled(result.action, f"{output or path}, {holds}"), *terminal.gap_lines(trace.gaps)]
    if result.original:
        lines.append(terminal.labelled("note", f"the damaged file is kept as {result.original}"))
    return lines
