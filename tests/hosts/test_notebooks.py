"""The cell magic, the findings' displays and cells as locations, all in one real kernel."""

import base64
import html
import json
import os
import re
import subprocess
import sys

import pytest

from tests.hosts.kernel import running_kernel
from tests.hosts.pages import examples
from tests.support import ROOT, commands

MODEL = """\
class Share(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(2))
    def forward(self, x):
        return self.gain * x / x.sum()  # <script>alert("&")</script> [bold]
zeros = torch.zeros(2)
"""
MADE_UP_NAME = re.compile(r"\d{5,}\.py")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with running_kernel(tmp_path_factory.mktemp("notebook"), tmp_path_factory.mktemp("ipython")) as kernel:
        kernel.manual = [kernel.run(code) for code in examples("notebooks.md", "python")]
        kernel.division = f"cell {kernel.run(MODEL).count}, line 6"
        kernel.run("import recorder")
        yield kernel


def command(*words):
    return commands.run(*words).output


def test_the_manual_shows_real_output(kernel):
    assert [outcome.status for outcome in kernel.manual] == ["ok"] * 3
    assert kernel.manual[1].answer.startswith(examples("notebooks.md", "text")[0])


def test_findings_display_as_their_commands_do(kernel):
    outcome = kernel.run(
        "%%nananalyze -o shown.h5\nShare()(zeros).sum().backward()",
    )
    names = ["first_bad", "timeline", "grads", "show", "replay", "graph"]
    shown = kernel.run(
        f"run = analyzer.open('shown.h5')\ndisplay(*(getattr(run, name)() for name in {names}))\nrun.close()"
    ).displays

    assert shown[0]["text/plain"] == outcome.answer
    for name, bundle in zip(names, shown, strict=True):
        printed = command(name.replace("_", "-"), kernel.folder / "shown.h5").replace(f"{kernel.folder}/", "")
        assert bundle["text/plain"].split() == printed.split()
        assert not MADE_UP_NAME.search(printed)
        if name != "graph":
            assert html.unescape(re.sub("<[^>]*>", "", bundle["text/html"])) == bundle["text/plain"]
    assert '<script>alert("&")</script> [bold]' in outcome.answer
    assert "<script>" not in outcome.displays[-1]["text/html"]
    picture = base64.b64decode(re.search('base64,([^"]*)', shown[-1]["text/html"])[1]).decode()
    assert "<svg" in picture and kernel.division in picture
    assert [bundle["text/plain"].split(":")[0] for bundle in kernel.manual[2].displays[-2:]] == ["trace", "same"]


def test_the_cell_runs_as_it_would_without_the_magic(kernel):
    outcome = kernel.run("%%nananalyze  # it's a comment\n%env SOME_NAME=1\ntotal = zeros.sum() + 3\ntotal")

    assert (outcome.status, outcome.results) == ("ok", ["tensor(3.)"])
    assert outcome.answer.startswith("clean")
    assert kernel.run(f"total is Out[{outcome.count}]").results == ["True"]
    assert kernel.run("%%nananalyze\ntotal + 1;  # not shown").results == []


def test_an_exception_shows_at_its_line_and_fails_the_cell(kernel):
    outcome = kernel.run("%%nananalyze\n\nodds = Share()(zeros)\ntorch.multinomial(odds, 1)\nreached = True")

    assert outcome.status == "error"
    (traceback,) = outcome.errors
    assert re.findall("^(?:Cell|File) .*", traceback, re.MULTILINE) == [f"Cell In[{outcome.count}], line 4"]
    for message in (outcome.answer, outcome.streams):
        assert f"`multinomial` raised on it at cell {outcome.count}, line 4" in message
    assert f"--> {kernel.division} in" in outcome.answer
    assert kernel.run("'reached' in dir()").results == ["False"]


def test_code_that_calls_the_magic_gets_its_exception(kernel):
    outcome = kernel.run("get_ipython().run_cell_magic('nananalyze', '', '{}[1]')\nprint('went on')")

    assert (outcome.status, len(outcome.errors), outcome.streams) == ("error", 1, "")


def test_an_interrupt_leaves_the_kernel_usable(kernel):
    code = "%%nananalyze\nimport time\nzeros + 1\nprint('waiting', flush=True)\nwhile True: time.sleep(0.01)"
    outcome = kernel.run(code, interrupt_at="waiting")

    assert outcome.status == "error" and "KeyboardInterrupt" in outcome.errors[0]
    assert "raised KeyboardInterrupt" in outcome.answer
    assert kernel.run("torch._C._len_torch_dispatch_stack()").results == ["0"]
    assert kernel.run("%%nananalyze\nzeros + 1").answer.startswith("clean")


@pytest.mark.parametrize("flags", ["", "--watch"])
def test_a_nan_left_in_a_variable_is_not_clean(kernel, flags):
    left = kernel.run(f"%%nananalyze {flags}\nout = Share()(zeros)").answer
    mended = kernel.run(
        f"%%nananalyze {flags}\nraw = Share()(zeros)\nout = raw.nan_to_num()\nmask = torch.full((2,), -torch.inf)"
    ).answer

    assert f"--> {kernel.division} in" in left and "left in `out`" in left
    assert mended.startswith("clean") and "noticed" not in mended


def test_running_again_leaves_no_more_files_and_spares_the_users(kernel):
    (kernel.folder / "mine.h5").write_text("the user's")
    before = {path.name for path in kernel.folder.iterdir()}
    for flags in ("", "-o mine.h5") * 2:
        kernel.run(f"%%nananalyze {flags}\nzeros + 1")

    assert {path.name for path in kernel.folder.iterdir()} - before == {"mine.h5.1"}
    assert (kernel.folder / "mine.h5.1").read_text() == "the user's"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--wach", "--watch"),
        ("--keep-last", "--keep-last needs a value"),
        ("-o", "-o needs a value"),
        ("train.py", "only flags"),
        ("-o 'open", "cannot read the flags"),
        ("-o nowhere/run.h5", "does not exist"),
    ],
)
def test_a_bad_flag_gives_one_line(kernel, flags, complaint):
    outcome = kernel.run(f"%%nananalyze {flags}\nprint('ran')")

    (line,) = outcome.streams.splitlines()
    assert complaint in line
    assert (outcome.status, outcome.errors, outcome.displays) == ("error", [], [])


def test_a_trace_keeps_its_cells_for_a_reader_elsewhere(kernel):
    recording = "model = Share()\nrecorder.record(lambda: model(zeros + {}).sum().backward(), '{}.h5');"
    a, b = (kernel.run(recording.format(*each)).count for each in ((0, "a"), (1, "b")))
    trace = kernel.folder / "a.h5"

    location = json.loads(command("first-bad", trace, "--json"))["culprit"]["location"]
    assert location.keys() == {"file", "line", "function", "code", "cell"}
    assert f"cell {location['cell']}, line {location['line']}" == kernel.division
    stack = command("first-bad", trace, "--stack")
    assert f"outermost first:\n  cell {a}, line 2, in <module>" in stack
    listed = command("ops", trace, "--line", kernel.division)
    assert "aten.div" in listed and "aten.add" not in listed
    difference = command("diff", trace, kernel.folder / "b.h5")
    assert f"cell {a}, line 2 in a, cell {b}, line 2 in b" in difference
    assert not MADE_UP_NAME.search(stack + listed + difference)


def test_debug_inf_nan_names_cells(kernel):
    printed = kernel.run("recorder.debug_inf_nan(lambda: Share()(zeros))").streams

    assert f"{kernel.division}, in forward" in printed and not MADE_UP_NAME.search(printed)


def test_terminal_ipython_in_a_project_with_modules_of_our_names(tmp_path):
    for name in ("recorder", "analyzer"):
        (tmp_path / f"{name}.py").write_text("WHOSE = 'theirs'")
    cells = [
        "%load_ext nananalyze",
        "import sys, recorder; print('loaded torch:', 'torch' in sys.modules)",
        "%%nananalyze\nimport torch\ntorch.zeros(1, requires_grad=True).sqrt().backward()",
        "import analyzer, recorder; print(analyzer.WHOSE, recorder.WHOSE)",
    ]
    program = f"""
from IPython.terminal.interactiveshell import TerminalInteractiveShell
for cell in {cells}:
    TerminalInteractiveShell.instance().run_cell(cell, store_history=True)
"""
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "IPYTHONDIR": str(tmp_path / "home")}
    words = [sys.executable, "-c", program]
    printed = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    for expected in ("loaded torch: False", "--> cell 3, line 3 in <module>", "theirs theirs"):
        assert expected in printed
