import click

from analyzer.commands.shared import json_option, rank_option, traces_argument


@click.command("info")
@traces_argument
@rank_option
@json_option
def command(paths: tuple[str, ...], rank: int | None, as_json: bool) -> None:
    """Say what a trace holds and what state it is in."""
    from analyzer.commands.opening import open_run
    from analyzer.findings.info import describe
    from analyzer.render import info, terminal

    with open_run(paths) as run:
        finding = describe(run, rank)
    if as_json:
        click.echo(info.to_json(finding))
    else:
        terminal.print_lines(terminal.make_console(), info.to_lines(finding))
