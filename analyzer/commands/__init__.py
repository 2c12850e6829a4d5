"""The `nananalyze` command. Each subcommand is the `command` of the module with its name.

Subcommands import their analysis inside the function, so that `--help` loads neither NumPy nor HDF5.
"""

import importlib
import os
import sys
from typing import Any, NoReturn

import click

from analyzer.commands.shared import EXIT_COULD_NOT_TELL
from analyzer.errors import AnalysisError
from recorder.tracefile.errors import TraceError

_COMMANDS = ("first-bad", "diff", "graph", "grads", "timeline", "ops", "show", "replay", "report", "info", "repair")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return self.commands.get(cmd_name)
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BrokenPipeError:  # from `--help`, for which click would exit with 1
            _leave_closed_pipe()

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # at exit, a closed pipe would give a traceback and another status
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BrokenPipeError:
            _leave_closed_pipe()
        except KeyboardInterrupt:
            _fail("interrupted")
        except (TraceError, AnalysisError, OSError) as error:
            _fail(str(error))
        except Exception as error:
            if os.environ.get("NANANALYZE_TRACEBACK"):
                raise
            _fail(f"internal error or malformed trace ({error!r}); NANANALYZE_TRACEBACK=1 shows where")


def _leave_closed_pipe() -> NoReturn:
    """The reader, such as `head`, has had enough. With `2>&1` it had both streams."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(EXIT_COULD_NOT_TELL)


def _fail(message: str) -> NoReturn:
    from analyzer.words import printable

    try:
        click.echo(f"error: {printable(message)}", err=True)
    except BrokenPipeError:
        _leave_closed_pipe()
    sys.exit(EXIT_COULD_NOT_TELL)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nananalyze")
def main() -> None:
    """Read a trace of a PyTorch run and find where its numbers went wrong.

    Exit status: 0 nothing found, 1 a finding, 2 could not run or could not tell.
    """
