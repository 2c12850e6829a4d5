import sys
from typing import Any

import click

from analyzer.commands.shared import Count, json_option, rank_option, traces_argument

_PHASE = click.Choice(["forward", "backward", "optimizer"], case_sensitive=False)


@click.command("ops")
@traces_argument
@click.option("--step", "steps", metavar="N|A:B", help="One step, or a range with both ends included; -1 is the last.")
@click.option("--phase", type=_PHASE, help="One phase of the step.")
@click.option("--module", metavar="GLOB", help="A module, with all that is inside it.")
@click.option("--op", metavar="GLOB", help="An operator or an autograd node: div, aten.div.Tensor, DivBackward0.")
@click.option("--line", metavar="FILE[:LINE]", help="Ops with this file or line in their stack.")
@click.option("--non-finite", is_flag=True, help="Ops with inf or nan in an output.")
@click.option("--limit", type=Count(min=1), help="At most this many ops; in the table, 200 by default.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with one row for each output.")
@rank_option
@json_option
def command(
    paths: tuple[str, ...], limit: int | None, as_csv: bool, rank: int | None, as_json: bool, **wanted: Any
) -> None:
    """List the recorded ops."""
    from analyzer.commands.opening import open_run
    from analyzer.findings.ops import OpFilter, ops
    from analyzer.render import ops as render
    from analyzer.render import terminal

    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    with open_run(paths) as run:
        log = ops(run.trace(rank), OpFilter(**wanted))
        console = terminal.make_console()
        if as_json:
            click.echo(render.to_json(log, limit))
        elif as_csv:
            render.write_csv(log, sys.stdout, limit)
            terminal.print_lines(terminal.make_console(stderr=True), terminal.gap_lines(log.trace.gaps))
        else:
            terminal.print_lines(console, render.to_lines(log, limit))
