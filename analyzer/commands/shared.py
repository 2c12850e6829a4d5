"""Options and exit statuses that the commands share."""

import click

EXIT_NOTHING_FOUND = 0
EXIT_FINDING = 1
EXIT_COULD_NOT_TELL = 2

json_option = click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
traces_argument = click.argument("paths", metavar="TRACE...", nargs=-1, required=True)
rank_option = click.option("--rank", type=click.IntRange(min=0), help="Which rank of a distributed run to read.")


def _positive(context: click.Context, parameter: click.Parameter, limit: float | None) -> float | None:
    if limit is not None and not 0 < limit < float("inf"):
        raise click.BadParameter("must be a positive finite number")
    return limit


above_option = click.option(
    "--above", type=float, callback=_positive, metavar="X", help="Treat finite magnitudes over X as bad too."
)
