"""The command, the cell magic and the pytest plug-in, which each need both the recorder and the analyzer.

They have a package of their own, since a project may have a `recorder` or an `analyzer` too.

PYTEST_DONT_REWRITE: or pytest would warn if it was imported first, as under `nananalyze run -m pytest`.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any


def main() -> None:
    _import_own("recorder")
    if sys.argv[1:2] == ["run"]:  # with no analyzer loaded, and no handler of click's around the program
        import_module("recorder.launch.run").main(sys.argv[2:], command="nananalyze run")
        return
    _import_own("analyzer")
    commands = import_module("analyzer.commands").main
    commands.add_command(import_module("recorder.launch.flags").command, "run")
    commands(prog_name="nananalyze")


def load_ipython_extension(shell: Any) -> None:
    import_module("nananalyze.extension").register(shell)


def _import_own(name: str) -> None:
    """From beside this package, whatever comes first on the path."""
    spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
    if spec is None or spec.loader is None:
        raise SystemExit(f"error: nananalyze's package `{name}` is missing; install nananalyze again")
    if getattr(sys.modules.get(name), "__file__", None) != spec.origin:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
