import json
import os
import subprocess
import sys

import torch
from click.testing import CliRunner
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from analyzer.commands import main
from recorder import active
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import StepFlag
from tests.support import ROOT


def start_python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    environment.pop("PYTHONHASHSEED", None)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, text=True, **pipes)


def python(folder, *arguments):
    process = start_python(folder, *arguments)
    out, err = process.communicate("typed\n", timeout=300)
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def steps_in(path):
    with TraceFile(path) as trace:
        assert trace.state == "sealed"
        steps = zip(trace.column("steps", "number"), trace.column("steps", "flags"), strict=True)
        return [int(number) for number, flags in steps if not flags & StepFlag.TAIL]


def answer(*arguments):
    return json.loads(CliRunner().invoke(main, [*map(str, arguments), "--json"]).stdout)


def assert_nothing_is_left():
    assert active.session() is None
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert not _global_optimizer_pre_hooks and not _global_optimizer_post_hooks
    assert torch.autograd._engine_run_backward.__module__.startswith("torch.")
