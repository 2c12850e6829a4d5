"""Runs the command line in this process, since a subprocess that imports torch is slow."""

import json

from click.testing import CliRunner

from analyzer.commands import main


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


def refuse(word):
    raise ValueError(f"{word} is not JSON")


def answer(*arguments, status=0):
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout, parse_constant=refuse)


def error(*arguments):
    result = run(*arguments)
    assert result.exit_code == 2, result.output
    assert "internal error" not in result.stderr
    return result.stderr
