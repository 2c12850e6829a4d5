"""Runs the examples of a page of the manual in the current folder, in their order."""

import contextlib
import io
import re
import runpy
import shlex
from pathlib import Path

from click.testing import CliRunner

import recorder
from analyzer.commands import main
from tests.support.launches import start_launcher, status_of
from tests.support.processes import python

PROGRAMS = ("nananalyze", "torchrun")


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def file_name(code):
    return (named := re.match(r"# (\S+\.py)\n", code)) and named[1]


def printed_by(action, *arguments):
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        try:
            action(*arguments)
        except recorder.BadStep as error:
            print(f"BadStep: {error}")
    return output.getvalue()


def run_command(command):
    """Returns what it printed. Only a recorded script may fail."""
    program, *words = shlex.split(command, comments=True)
    if program == "python":
        return printed_by(runpy.run_path, *words)
    if program == "torchrun":
        done = python(Path.cwd(), "-m", "torch.distributed.run", "--standalone", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr
    assert program == "nananalyze", command
    if words[0] == "run":
        Path("log").write_text("")
        status_of(start_launcher(Path.cwd(), *words[1:], PYTHONHASHSEED="0"))  # or `--seed` would start pytest again
        output = Path("log").read_text()
        assert "recorded to" in output, output
        return output
    result = CliRunner().invoke(main, words)
    assert result.exit_code in (0, 1), result.output
    return result.output


def outline(line):
    """Numbers, signs and the heights of plots depend on the processor. Python 3.10 knows no function's class."""
    line = re.sub(r" in \w+\.(\w+)", r" in \1", line.replace("-inf", "inf"))
    line = re.sub(r"-?\d[\d.,]*(e[+-]\d+)?", "N", line)
    return " ".join(re.sub("[▁-█!]", "", line).split())


def assert_shows(shown, output):
    """`...` stands for lines that are left out."""
    printed = iter(map(outline, output.replace(f"{Path.cwd()}/", "").splitlines()))
    for line in shown.splitlines():
        assert line.strip() == "..." or outline(line) in printed, f"{line}\n\nis not in\n\n{output}"


def run_examples(page):
    """A named file is only written, for a command to run. A `text` block is what the code before it printed."""
    names, output = {}, ""
    for language, code in blocks(page):
        if language == "python" and (name := file_name(code)):
            Path(name).write_text(code)
        elif language == "python":
            Path("example.py").write_text(code)
            output = printed_by(exec, compile(code, Path("example.py").absolute(), "exec"), names)
        elif language == "text":
            assert_shows(code, output)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                assert_shows(shown, run_command(command))
        elif language == "sh":
            for command in (line for line in code.splitlines() if line.startswith(PROGRAMS)):
                run_command(command)
