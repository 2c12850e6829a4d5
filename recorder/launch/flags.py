"""The command line. Flags stop at the script or module, as Python's own do."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from recorder.options import RESPONSES, Options
from recorder.rules import spellings
from recorder.rules.spellings import size, whole_number

DEFAULT_NAME = "python -m recorder"
_RESPONSE = click.Choice(RESPONSES, case_sensitive=False)


@dataclass(frozen=True)
class Request:
    output: Path
    target: str
    arguments: tuple[str, ...]
    is_module: bool
    seed: int | None
    deterministic: bool
    options: dict[str, Any]  # the keywords of `Recorder` that were given


def window(text: str) -> tuple[int, int | None]:
    start, stop = spellings.ends(text)
    return start or 0, stop


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("-o", "--output", default="run.h5", metavar="PATH", help="The trace to write.  [default: run.h5]")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as in `python -m`.")
@click.option("--watch", is_flag=True, default=None, help="Run at full speed, and record only a replay of a bad step.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="Seed torch, NumPy and Python.")
@click.option("--deterministic", is_flag=True, help="Choose repeatable kernels. Implies --seed 0.")
@click.option("--on-bad", type=_RESPONSE, help="What to do about a bad step.  [default: continue]")
@click.option("--above", type=float, metavar="X", help="A loss or gradient over X is bad too.")
@click.option("--break-at", metavar="STEP:OP", help="Open the debugger just before this op.")
@click.option("--keep-last", type=whole_number, metavar="N", help="Keep the last N steps, and those that went bad.")
@click.option("--window", type=window, metavar="START:STOP", help="Record from step START, up to but not STOP.")
@click.option("--every", type=whole_number, metavar="N", help="Record one step in N.")
@click.option("--max-bytes", type=size, metavar="SIZE", help="Bound the file, such as 500M.")
@click.option("--first-step", type=whole_number, metavar="N", help="The number of a resumed run's first step.")
@click.option("--overwrite", is_flag=True, default=None, help="Replace an older trace instead of moving it aside.")
@click.option("--save-ops", multiple=True, metavar="PATTERN", help="Save these ops' whole tensors. Repeatable.")
@click.option("--save-modules", multiple=True, metavar="PATTERN", help="Save these modules' whole tensors. Repeatable.")
@click.option("--tensor-budget", type=size, metavar="SIZE", help="Bound the whole tensors that are saved.")
@click.option("--keep-source/--no-keep-source", default=None, help="Whether the trace holds your source code.")
@click.option("--keep-data/--no-keep-data", default=None, help="Whether the trace holds tensors' elements.")
@click.option("--eager", is_flag=True, default=None, help="Run compiled code op by op, to see inside it.")
@click.option("--rank-timeout", type=float, metavar="SECONDS", help="How long ranks wait to agree on a bad step.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    output: str, script: str, args: tuple[str, ...], is_module: bool, seed: int | None, deterministic: bool, **rest: Any
) -> Request:
    """Run a script as Python would, and record it.

    \b
      nananalyze run --watch train.py --lr 0.1
      python -m recorder -o run.h5 --keep-last 3 train.py
      torchrun --nproc-per-node 8 -m nananalyze run --watch train.py
    """
    options = {name: given for name, given in rest.items() if given not in (None, ())}
    try:
        Options.from_keywords(options)
    except (TypeError, ValueError) as error:
        raise click.UsageError(_in_terms_of_flags(str(error))) from None
    if deterministic and seed is None:
        seed = 0
    return Request(spellings.path(output), script, args, is_module, seed, deterministic, options)


def parse(arguments: list[str], name: str = DEFAULT_NAME) -> Request:
    """Exits after `--help`, and raises `click.UsageError`."""
    try:
        with command.make_context(name, _with_units_joined(arguments)) as context:
            request: Request = command.invoke(context)
    except click.exceptions.Exit as done:
        raise SystemExit(done.exit_code) from None
    return request


def _with_units_joined(arguments: list[str]) -> list[str]:
    """Without quotes, the unit of `--max-bytes 1.5 GiB` would be taken for the script."""
    found = command.make_context("", list(arguments), resilient_parsing=True).params
    script = len(arguments) - len(found.get("args") or ()) - 1
    is_unit = re.fullmatch(spellings.UNIT, found.get("script") or "", re.IGNORECASE) and not found.get("is_module")
    if not (is_unit and 0 < script < len(arguments) - 1 and arguments[script - 1][-1:].isdecimal()):
        return arguments
    if Path(arguments[script]).exists():
        return arguments
    joined = " ".join(arguments[script - 1 : script + 1])
    return _with_units_joined([*arguments[: script - 1], joined, *arguments[script + 1 :]])


def _in_terms_of_flags(message: str) -> str:
    message = message.replace("`keep_data=False`", "--no-keep-data").replace("`window[1]`", "the end of --window")
    return re.sub("`([a-z_]+)`", lambda name: "--" + name[1].replace("_", "-"), message)
