import re
import sys
from contextlib import ExitStack

import click

from analyzer.commands.shared import EXIT_COULD_NOT_TELL, EXIT_FINDING, EXIT_NOTHING_FOUND, json_option, rank_option


def _step_pair(context: click.Context, parameter: click.Parameter, given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    match = re.fullmatch(r"(\d{1,18}):(\d{1,18})", given.strip())
    if not match:
        raise click.BadParameter("expected a step of each run, as in 0:100")
    return int(match[1]), int(match[2])


@click.command("diff")
@click.argument("path_a", metavar="A")
@click.argument("path_b", metavar="[B]", required=False)
@click.option("--steps", callback=_step_pair, metavar="A:B", help="Pair step A of one run with step B, and so on.")
@click.option("--exact", is_flag=True, help="Report the first bit that differs.")
@click.option("--rtol", type=float, metavar="X", help="Allow this relative difference, not the derived one.")
@click.option("--atol", type=float, metavar="X", help="Allow this absolute difference, not the derived one.")
@click.option("--all", "show_all", is_flag=True, help="List every module, step and changed line.")
@rank_option
@json_option
def command(
    path_a: str,
    path_b: str | None,
    steps: tuple[int, int] | None,
    exact: bool,
    rtol: float | None,
    atol: float | None,
    show_all: bool,
    rank: int | None,
    as_json: bool,
) -> None:
    """Name the first op where two runs part, and why.

    A and B are each a trace, or a folder or quoted glob of rank files. Given two ranks of one run, or a distributed
    run alone, it finds the replicas whose parameters drift.
    """
    from analyzer.commands.opening import open_run
    from analyzer.findings.diff import diff
    from analyzer.render import diff as render
    from analyzer.render import terminal

    with ExitStack() as opened:
        runs = [opened.enter_context(open_run([path])) for path in (path_a, path_b) if path is not None]
        finding = diff(*runs, steps=steps, exact=exact, rtol=rtol, atol=atol, rank=rank)
    if as_json:
        click.echo(render.to_json(finding))
    else:
        terminal.print_lines(terminal.make_console(), render.to_lines(finding, show_all=show_all))
    statuses = {"different": EXIT_FINDING, "inconclusive": EXIT_COULD_NOT_TELL}
    sys.exit(statuses.get(finding.verdict, EXIT_NOTHING_FOUND))
