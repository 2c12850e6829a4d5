"""Options and exit statuses that the commands share."""

from pathlib import Path
from typing import Any

import click

from recorder.rules import spellings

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


class OutputFile(click.Path):
    def __init__(self) -> None:
        super().__init__(dir_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(spellings.path(value), param, ctx)


class Count(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(spellings.whole_number(value), param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)
