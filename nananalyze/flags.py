"""The launcher's flags, where what runs is a cell or a test and no script."""

import click

from recorder.launch.flags import Request, parse

_NO_SCRIPT = "\0"  # no user can type it


def parse_flags(words: list[str], *, output: str) -> Request:
    """`output` is the trace's path if there is no `-o`. Raises `click.UsageError`."""
    try:
        request = parse(["-o", output, *words, _NO_SCRIPT])
    except click.UsageError as error:
        if isinstance(error, click.MissingParameter) or repr(_NO_SCRIPT) in error.format_message():
            raise click.UsageError(f"{words[-1]} needs a value") from None
        raise
    if request.is_module or request.target != _NO_SCRIPT:
        raise click.UsageError(f"only flags can be given here, not {'-m' if request.is_module else request.target!r}")
    return request
