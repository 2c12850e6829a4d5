import sys

import click

from analyzer.commands.shared import (
    EXIT_COULD_NOT_TELL,
    EXIT_FINDING,
    EXIT_NOTHING_FOUND,
    json_option,
    rank_option,
    traces_argument,
)
from recorder.rules.spellings import whole_number

_EXITS = {"clean": EXIT_NOTHING_FOUND, "bad": EXIT_FINDING, "inconclusive": EXIT_COULD_NOT_TELL}


@click.command("grads")
@traces_argument
@click.option("--step", type=whole_number, metavar="N", help="Judge this step alone; -1 is the last.")
@click.option("--all", "show_all", is_flag=True, help="List every tensor, cause and layer.")
@rank_option
@json_option
def command(paths: tuple[str, ...], step: int | None, show_all: bool, rank: int | None, as_json: bool) -> None:
    """Say which parameters do not learn, and why."""
    from analyzer.commands.opening import open_run
    from analyzer.findings.grads import grads
    from analyzer.render import grads as render
    from analyzer.render import terminal

    with open_run(paths) as run:
        finding = grads(run.trace(rank), step)
    if as_json:
        click.echo(render.to_json(finding))
    else:
        terminal.print_lines(terminal.make_console(), render.to_lines(finding, show_all))
    sys.exit(_EXITS[finding.verdict])
