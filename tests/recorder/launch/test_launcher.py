import dataclasses
import os
import py_compile
import signal
import time
import zipapp

import click
import pytest

from analyzer.reading.trace import Trace
from recorder.launch.flags import command, parse
from recorder.options import Options
from tests.support.launches import start_launcher, status_of
from tests.support.processes import answer, python, start_python, steps_in

SHOW = """
import atexit, pickle, signal, sys
class Own: pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()), input())
print(type(__loader__).__name__, signal.getsignal(signal.SIGTERM), "torch" in sys.modules)
atexit.register(lambda: print(pickle.dumps(Own()), signal.signal.__module__, len(sys.meta_path)))
sys.exit(7)
"""

# Without an optimizer, since making one imports Dynamo and doubles the time that a process takes.
TRAIN = """
import torch
model = torch.nn.Linear(3, 1)
def step(divisor=1, batch=None):
    model.zero_grad()
    loss = model(torch.ones(2, 3) if batch is None else batch).sum() * 0 / divisor
    loss.backward()
"""


def assert_like_python(folder, *arguments, flags=()):
    plain, recorded = python(folder, *flags, *arguments), python(folder, *flags, "-m", "recorder", *arguments)
    theirs = [line for line in recorded.stderr.splitlines() if not line.startswith(("nananalyze:", "next:"))]
    assert (recorded.returncode, recorded.stdout, theirs) == (plain.returncode, plain.stdout, plain.stderr.splitlines())
    return recorded


@pytest.mark.parametrize("target", ["app/show.py", "link.py", "-m app.show", "-m app", "app", "app.pyz", "show.pyc"])
def test_a_program_sees_what_python_shows_it(tmp_path, target):
    (tmp_path / "app").mkdir()
    for name in ("show.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(SHOW)
    (tmp_path / "link.py").symlink_to("app/show.py")
    zipapp.create_archive(tmp_path / "app")
    py_compile.compile(tmp_path / "app/show.py", tmp_path / "show.pyc")
    recorded = assert_like_python(tmp_path, *target.split(), "-o", "--", "--help", "a b")
    assert recorded.returncode == 7
    assert "nothing was recorded: the program never imported torch" in recorded.stderr


def test_an_isolated_interpreter_keeps_its_path(tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    assert assert_like_python(tmp_path, "show.py", flags=["-I"]).returncode == 7


@pytest.mark.parametrize("target", ["fail.py", "-m fail"])
@pytest.mark.parametrize(
    "source",
    [
        "try: 1 / 0\nexcept Exception as error: raise KeyError from error",
        "def broken(:",
        "raise KeyboardInterrupt",
        "raise SystemExit('a message')",
        "import sys\nsys.excepthook = lambda *error: print('own hook')\n1 / 0",
    ],
)
def test_a_program_fails_as_under_python(tmp_path, source, target):
    (tmp_path / "fail.py").write_text(source)
    assert assert_like_python(tmp_path, *target.split()).returncode != 0


def test_a_crash_keeps_its_traceback_and_its_trace(tmp_path):
    before = "import os\nos.environ['OMP_NUM_THREADS'] = '2'\nos.chdir('..')\n"
    after = "print(torch.get_num_threads())\nstep(), step(0)\ntorch.ones(2) @ torch.ones(3)\n"
    (tmp_path / "train.py").write_text(before + TRAIN + after)
    assert "RuntimeError" in assert_like_python(tmp_path, "train.py").stderr
    culprit = answer("first-bad", tmp_path / "run.h5")["culprit"]
    assert (culprit["step"], culprit["location"]["function"]) == (1, "step")


def test_seeded_runs_with_workers_are_the_same(tmp_path):
    before = "import random, numpy\nprint(random.random(), numpy.random.rand(), hash('a'))\n"
    after = """
if __name__ == "__main__":
    print(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic)
    import sys
    for batch in torch.utils.data.DataLoader(torch.randn(3, 3), num_workers=1, multiprocessing_context=sys.argv[1]):
        step(batch=batch)
"""
    (tmp_path / "train.py").write_text(before + TRAIN + after)
    flags = "-m", "recorder", "--seed", "5", "--deterministic"
    runs = [python(tmp_path, *flags, "-o", f"{how}.h5", "train.py", how) for how in ("fork", "spawn")]
    assert [run.returncode for run in runs] == [0, 0]
    assert runs[0].stdout.splitlines()[0] in runs[1].stdout and "True True" in runs[0].stdout
    assert sorted(path.name for path in tmp_path.glob("*.h5*")) == ["fork.h5", "spawn.h5"]
    assert steps_in(tmp_path / "fork.h5") == [0, 1, 2]
    assert answer("diff", tmp_path / "fork.h5", tmp_path / "spawn.h5")["verdict"] == "same"


@pytest.mark.parametrize(
    ("name", "handler", "status", "steps"),
    [
        ("SIGTERM", "signal.SIG_DFL", -signal.SIGTERM, [2, 3, 4]),
        ("SIGTERM", "lambda *_: stop.append(1)", 3, [2, 3, 5, 6]),
        ("SIGUSR1", "signal.SIG_DFL", -signal.SIGUSR1, [2, 3, 4]),
        ("SIGUSR1", "lambda *_: stop.append(1)", 3, [5, 6]),
    ],
)
def test_a_signal_saves_what_is_held(tmp_path, name, handler, status, steps):
    before = "from recorder import name\n"  # so it is a module of the recorder that first imports torch
    after = f"""
import signal, time
stop = []
assert signal.signal(signal.{name}, {handler}) == signal.SIG_DFL
for _ in range(5):
    step()
print("ready", flush=True)
while not stop:
    time.sleep(0.01)
step(), step()
raise SystemExit(3)
"""
    (tmp_path / "train.py").write_text(before + TRAIN + after)
    with start_python(tmp_path, "-m", "recorder", "--keep-last", "2", "train.py") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(getattr(signal, name))
        assert process.wait(300) == status
    assert steps_in(tmp_path / "run.h5") == steps


@pytest.mark.parametrize("where", ["hang()", "hang_in_the_next_read(); time.sleep(300)"])
def test_a_process_that_hangs_saves_what_is_held_and_ends(tmp_path, where):
    """A mutex that is locked twice waits as a stream does behind a dead rank: no signal interrupts it."""
    after = f"""
import ctypes, time
from recorder import active
from recorder.launch import watchdog
watchdog.SECONDS_TO_END = 3
mutex = ctypes.create_string_buffer(64)
def hang():
    while True:
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
def hang_in_the_next_read():
    active.session().stepper._keeper.flush = hang
for _ in range(5):
    step()
open("ready", "w").close()
{where}
"""
    (tmp_path / "train.py").write_text(TRAIN + after)
    process = start_launcher(tmp_path, "--keep-last", "2", "train.py")
    while process.is_alive() and not (tmp_path / "ready").exists():
        time.sleep(0.05)
    time.sleep(0.5)
    os.kill(process.pid, signal.SIGUSR1)
    assert status_of(process) == -signal.SIGUSR1
    with Trace(tmp_path / "run.h5") as trace:
        assert trace.step_numbers[:2] == [2, 3]


def test_every_option_of_the_recorder_is_a_flag():
    assert {field.name for field in dataclasses.fields(Options)} <= {flag.name for flag in command.params}
    given = "--window 3: --max-bytes 1.5G --no-keep-source --save-ops a --save-ops b --first-step 0 --eager train.py"
    assert parse(given.split()).options == {
        "window": (3, None),
        "max_bytes": 3 << 29,
        "keep_source": False,
        "save_ops": ("a", "b"),
        "first_step": 0,
        "eager": True,
    }
    assert parse(["train.py"]).options == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "Missing argument"),
        ("--keep-lst 2 a.py", "--keep-last"),
        ("--every 0 a.py", "--every must be at least 1"),
        ("--window 5:5 a.py", "the end of --window must be at least 6"),
        ("--max-bytes lots a.py", "not a size"),
        ("--break-at 7 a.py", "--break-at must be an op id"),
        ("--seed -1 a.py", "--seed"),
    ],
)
def test_a_bad_flag_is_named(given, message):
    with pytest.raises(click.UsageError) as caught:
        parse(given.split())
    assert message in caught.value.format_message()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--nothing a.py", "--nothing"),
        ("missing.py", "no such file"),
        ("-o a.py a.py", "-o takes the trace"),
        ("-o a.py b.py", "-o takes the trace"),
        ("-o missing/run.h5 a.py", "does not exist"),
        ("-o . a.py", "is a folder"),
    ],
)
def test_bad_input_gets_one_line_before_the_program_runs(tmp_path, given, message):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text("print('ran')")
    run = python(tmp_path, "-m", "recorder", *given.split())
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert message in run.stderr
    assert (tmp_path / "a.py").read_text() == "print('ran')"
