import shlex
import sys

import click

from analyzer.commands.shared import (
    EXIT_COULD_NOT_TELL,
    EXIT_FINDING,
    EXIT_NOTHING_FOUND,
    above_option,
    json_option,
    traces_argument,
)

_EXITS = {"clean": EXIT_NOTHING_FOUND, "bad": EXIT_FINDING, "inconclusive": EXIT_COULD_NOT_TELL}


@click.command("first-bad")
@traces_argument
@above_option
@click.option("--stack", "show_stack", is_flag=True, help="Show whole stacks.")
@click.option("--all", "show_all", is_flag=True, help="List every source of inf or nan, the harmless ones too.")
@json_option
def command(paths: tuple[str, ...], above: float | None, show_stack: bool, show_all: bool, as_json: bool) -> None:
    """Name the op and the line that made the harmful inf or nan."""
    from analyzer.commands.opening import open_run
    from analyzer.findings.first_bad import first_bad
    from analyzer.render import first_bad as render
    from analyzer.render import terminal
    from recorder.tracefile.progress import progress_bar

    with open_run(paths) as run, progress_bar("searching") as progress:
        finding = first_bad(run, above, progress)
    if as_json:
        click.echo(render.to_json(finding))
    else:
        lines = render.to_lines(finding, shlex.join(paths), show_stack=show_stack, show_all=show_all)
        terminal.print_lines(terminal.make_console(), lines)
    sys.exit(_EXITS[finding.verdict])
