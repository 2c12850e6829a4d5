import click

from analyzer.commands.shared import json_option, rank_option, traces_argument


@click.command("timeline")
@traces_argument
@click.option("--all", "show_all", is_flag=True, help="List every module, not only the first few of each table.")
@rank_option
@json_option
def command(paths: tuple[str, ...], show_all: bool, rank: int | None, as_json: bool) -> None:
    """Plot loss, gradients and activations over the steps."""
    from analyzer.commands.opening import open_run
    from analyzer.findings.timeline import timeline
    from analyzer.render import terminal
    from analyzer.render import timeline as render

    with open_run(paths) as run:
        finding = timeline(run.trace(rank))
    if as_json:
        click.echo(render.to_json(finding))
    else:
        terminal.print_lines(terminal.make_console(), render.to_lines(finding, show_all))
