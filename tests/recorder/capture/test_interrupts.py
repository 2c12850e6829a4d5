"""Ctrl-C leaves torch as it was and the trace whole, wherever it lands."""

import gc
import inspect
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import recorder
from analyzer.reading.trace import NO_OPS, Trace

SOURCE = str(Path(recorder.__file__).parent)
# The files that switch torch's state, or decide when it is switched back.
SWITCHES = (
    "active",
    "recording",
    "watcher",
    "private",
    "patches",
    "dispatch",
    "eagerness",
    "regions",
    "window",
    "loop",
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture
def training():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()

    step()
    return step, [model, optimizer]


def torch_state():
    return {
        "grad": torch.is_grad_enabled(),
        "function": torch._C._is_torch_function_enabled(),
        "excluded": repr(torch._C._dispatch_tls_local_exclude_set()),
        "modes": torch._C._len_torch_dispatch_stack(),
        "in a mode": is_in_torch_dispatch_mode(),
        "engine": torch.autograd._engine_run_backward,
        "hooks": [*optimizer_module._global_optimizer_pre_hooks, *optimizer_module._global_optimizer_post_hooks],
        "scaler": torch.amp.GradScaler.update,
        "cuda graph": torch.cuda.CUDAGraph.replay,
        "finders": sys.meta_path[:],
        "stance": torch._dynamo.eval_frame._stance.stance,
        "recording": recorder.active.session(),
    }


class Interrupter:
    """Raises where Python handles signals: as a function starts, and as a C function returns. Once at each place."""

    def __init__(self):
        self.places = {}
        self.last = None

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if event not in ("call", "c_return") or not code.co_filename.startswith(SOURCE):
            return
        if event == "call" and code.co_name == "__exit__":  # no `try` can cover a function's first instruction
            return
        if event == "call" and code.co_flags & inspect.CO_GENERATOR:  # it may be one that is only being freed
            return
        if (place := (code, frame.f_lasti, event)) not in self.places and Path(code.co_filename).stem in SWITCHES:
            self.last = self.places[place] = f"{event} at {code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt

    def interrupts(self, run):
        self.last = None
        sys.setprofile(self)
        try:
            run()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        assert self.last is None, "an interrupt was swallowed"
        return False


def record(step, state, path):
    recorder.record(step, path, overwrite=True, eager=True)


def watch(step, state, path):
    with recorder.watch(step, path, state, overwrite=True, every=2) as watched:
        watched()
        watched()


@pytest.mark.parametrize("run", [record, watch])
def test_ctrl_c_at_each_switch_leaves_torch_as_it_was(run, training, path):
    run(*training, path)
    before, interrupter = torch_state(), Interrupter()
    gc.freeze()  # which keeps the collections below quick
    try:
        while interrupter.interrupts(lambda: run(*training, path)):
            gc.collect()  # a guard that was left behind acts when it is freed
            assert torch_state() == before, interrupter.last
    finally:
        gc.unfreeze()
    assert len(interrupter.places) > 30


def test_ctrl_c_at_any_moment_leaves_a_whole_trace(training, path):
    step, _ = training
    before = torch_state()
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    callbacks = gc.callbacks[:]
    gc.callbacks.clear()  # hypothesis leaves one, and Python drops an exception that lands in it
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.03, 15):
            finished = 0
            with pytest.raises(KeyboardInterrupt), recorder.Recorder(path, overwrite=True):
                gc.collect()  # nor may it land in the weak reference callback of an earlier h5py object
                signal.setitimer(signal.ITIMER_VIRTUAL, delay)
                while finished < 5000:
                    step()
                    finished += 1
            assert torch_state() == before
            with Trace(path) as trace:
                steps = list(trace.steps())
                # A step is written when the next one begins, and an interrupt during that cuts it short.
                allowed = {f"step {step.number} was cut short" for step in steps[-1:]}
                assert len(steps) >= finished - 1
                assert set(trace.gaps) <= (allowed if finished > 1 else allowed | {NO_OPS})
                ops = (step.op(index) for step in steps for index in range(len(step)))
                assert all(len(op.inputs) == 3 for op in ops if op.operator.family == "addmm")
    finally:
        gc.callbacks[:] = callbacks
        signal.signal(signal.SIGVTALRM, previous)
