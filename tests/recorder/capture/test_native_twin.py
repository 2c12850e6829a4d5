"""The C twins write the very tables that their Python definitions write, and fail as those do."""

import gc
import runpy
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import recorder
from recorder import stats
from recorder.capture import writer
from recorder.capture.fastpath import twins
from recorder.capture.hooks.observer import Observer
from recorder.capture.ledger.modules import Modules
from recorder.internals.methods import SAME_AS_METHOD
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import INDEX_TABLES, STEP_TABLES
from tests.benchmarks import workloads
from tests.support import ROOT

pytestmark = [
    pytest.mark.skipif(not stats.NATIVE, reason="the C extensions are not in use"),
    pytest.mark.filterwarnings("error:nananalyze"),
]

CASES = ROOT / "tests" / "cases" / "first_bad"
# Their traces differ between any two runs: they hold uninitialised memory, or train under Lightning.
UNREPEATABLE = ("uninitialised_parameter", "ctc_", "nan_in_batch_lstm", "lightning_")


def tables_of(path):
    with TraceFile(path) as trace:
        columns = ((table, name) for table, row in (STEP_TABLES | INDEX_TABLES).items() for name in row.names)
        tables = {(table, name): trace.column(table, name) for table, name in columns}
    sequence = tables["nodes", "sequence"]  # counted from the start of the process
    sequence[sequence >= 0] -= min(sequence[sequence >= 0], default=0)
    return {key: column.tobytes() for key, column in tables.items()}


def assert_twins_agree(build, steps, tmp_path, monkeypatch, **options):
    assert twins.ENABLED, "the kernel is built but the twins are not: run `python setup.py build_ext --inplace`"
    traces = []
    for enabled in (False, True):  # from one line, so that the stacks are the same
        monkeypatch.setattr(twins, "ENABLED", enabled)
        torch.manual_seed(0)
        recorder.record(build(), tmp_path / "run.h5", steps=steps, overwrite=True, **options)
        traces.append(tables_of(tmp_path / "run.h5"))
    defined, twin = traces
    assert defined["ops", "operator"]
    assert [key for key in defined if defined[key] != twin[key]] == []


def training(model, loss_of, optimizer=torch.optim.AdamW, **settings):
    optimizer = optimizer(model.parameters(), **settings)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


def mlp():
    return workloads.mlp()[0]


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, n_positions=8, bos_token_id=0, eos_token_id=0)
    tokens = torch.randint(32, (2, 8))
    return training(GPT2LMHeadModel(config), lambda model: model(tokens, labels=tokens).loss, foreach=True)


def convnet():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    images = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    return training(model, lambda model: model(images).mean(), torch.optim.SGD, lr=0.1, momentum=0.9)


class Tagged(torch.Tensor):
    pass


def unusual_tensors():
    shared = torch.ones(4)

    def descend(depth):
        return descend(depth - 1) if depth else shared + 1

    def step():
        z = torch.randn(3, dtype=torch.complex64)
        (z * 2, z.conj() * 2, z.conj().imag + 1, z.imag + 1, z * 1j)
        (torch.eye(3).to_sparse() * 2, torch.ones(2, device="meta") + 1, torch.ones(2).as_subclass(Tagged) + 1)
        (torch.ones(0) + 1, torch.ones(2).to(torch.float8_e5m2), torch.cat([shared] * 300), descend(300))
        for strides in ((1, 1), (4, 1), (9, 1)):  # the stride of a dimension of one element must survive
            shared.as_strided((1, 4), strides) + 1
        (
            torch.ones([1] * 10) + 1,
            torch.ones(2, dtype=torch.uint8).view(torch.uint4).detach(),
            torch.ones(2).to_mkldnn(),
        )
        torch.add(shared, 1, out=torch.empty(0))
        torch.empty(2, 3).t().fill_(1).t_().div_(2).div_(1e-30).div_(torch.zeros(()))
        torch._foreach_mul_([shared, shared], 1.0)
        (torch.ones(20).unbind(), shared.chunk(2), torch.max(shared, 0, out=(torch.ones(()), torch.tensor(0))))
        shared.numpy()[0] += 1
        with recorder.expected():
            (shared * 0).log()
        with pytest.raises(RuntimeError, match="must match"):
            shared + torch.ones(3)
        return (shared > 1).sum().item() + shared.sum().item()

    return step


@pytest.mark.parametrize("build", [mlp, gpt, convnet, unusual_tensors])
def test_models(build, tmp_path, monkeypatch):
    assert_twins_agree(build, 3, tmp_path, monkeypatch)


def test_summaries_that_are_read_back_in_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("NANANALYZE_BATCHED", "1")
    assert_twins_agree(convnet, 2, tmp_path, monkeypatch)


def test_a_torch_without_the_dlpack_exchange_api(tmp_path, monkeypatch):
    twins._twins.bind(twins._objects_for_c() | {"exchange": None})
    try:
        assert_twins_agree(unusual_tensors, 2, tmp_path, monkeypatch)
    finally:
        twins._twins.bind(twins._objects_for_c())


@pytest.mark.parametrize("options", [{"keep_data": False}, {"save_ops": "aten.mul_"}, {"above": 1e-3}], ids=str)
def test_options(options, tmp_path, monkeypatch):
    assert_twins_agree(convnet, 2, tmp_path, monkeypatch, **options)


@pytest.mark.parametrize(
    "case", [path.stem for path in sorted(CASES.glob("*.py")) if not path.stem.startswith(UNREPEATABLE)]
)
def test_runs_that_go_bad(case, tmp_path, monkeypatch):
    script = runpy.run_path(str(CASES / f"{case}.py"))
    # A form's first call is left to Python, so the second step is the one that tests the twins.
    assert_twins_agree(script["build"], max(script["STEPS"], 2), tmp_path, monkeypatch)


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((str(func), repr((args, kwargs, result))))
        return result


def every_op_with_a_method():
    aten, x, scalar = torch.ops.aten, torch.tensor([[1.0, 2.0], [3.0, 5.0]]), torch.tensor(3.0, dtype=torch.float64)
    for other in (x + 1, scalar, 2, 0.5, True):
        (x + other, x * other, x / other, x.add(other, alpha=2), aten.mul.Tensor(2, x), aten.div.Tensor(2.0, x))
        x.clone().add_(other).mul_(other).div_(other)
    (x - 1, x.sub(scalar, alpha=3), x.long() / 2, x.half() * 1e-9, x.sqrt(), x.relu(), x.tanh(), scalar.view([]))
    x.clone().addcdiv_(x, x, value=-2).addcmul_(scalar, x).addcmul_(x, x, value=0.5).lerp_(x, 0.25).lerp_(x, 1)
    (torch.addmm(x[0, 0], x, x), torch.addmm(x, x, x, beta=0, alpha=2), x.mm(x), x[None].bmm(x.unsqueeze(0)))
    (x.detach(), x.t(), x.transpose(0, -1), x.view(-1), x.view(torch.int32))


def test_an_op_run_through_its_method_reaches_the_kernel_as_it_came(tmp_path, monkeypatch):
    calls = {}
    for enabled in (False, True):
        monkeypatch.setattr(twins, "ENABLED", enabled)
        with Listing() as listing:
            recorder.record(every_op_with_a_method, tmp_path / "run.h5", steps=2)
        calls[enabled] = listing.calls
    assert {name for name, _ in calls[False]} >= SAME_AS_METHOD
    assert calls[True] == calls[False]


def test_twins_serve_nearly_every_op(tmp_path, monkeypatch):
    handed_back, definition = [], Observer.handle

    def handle(*args):
        handed_back.append(args[1])
        return definition(*args)

    monkeypatch.setattr(Observer, "handle", handle)
    monkeypatch.setattr(writer, "_CALLER_DEPTH", writer._CALLER_DEPTH + 1)
    recorder.record(mlp(), tmp_path / "run.h5", steps=5)
    with TraceFile(tmp_path / "run.h5") as trace:
        assert len(handed_back) < trace.rows("ops") / 20


def fail_in_second_call(error, monkeypatch):
    name_in, calls = Modules.name_in, []

    def failing(*args):
        calls.append(None)
        if len(calls) == 2:
            raise error
        return name_in(*args)

    monkeypatch.setattr(Modules, "name_in", failing)


def test_a_fault_inside_a_twin_is_a_gap_and_the_op_still_runs(tmp_path, monkeypatch):
    fail_in_second_call(ValueError("broken"), monkeypatch)
    layer, x = nn.Tanh(), torch.ones(2)
    with pytest.warns(Warning, match="ValueError: broken"):
        result = recorder.record(lambda: layer(layer(x)), tmp_path / "run.h5")
    assert torch.equal(result, x.tanh().tanh())


def test_an_interrupt_inside_a_twin_reaches_the_program(tmp_path, monkeypatch):
    fail_in_second_call(KeyboardInterrupt(), monkeypatch)
    layer = nn.Tanh()
    with pytest.raises(KeyboardInterrupt):
        recorder.record(lambda: layer(layer(torch.ones(2))), tmp_path / "run.h5")
    with TraceFile(tmp_path / "run.h5") as trace:
        assert trace.rows("ops") == 2


def test_twins_keep_no_tensor_and_leak_no_object(tmp_path):
    step, blocks = mlp(), []
    with recorder.Recorder(tmp_path / "run.h5") as recording:
        for _ in range(3):
            memory = weakref.ref((torch.ones(2) + 1).untyped_storage())
            assert memory() is None
        for _ in range(2):
            for _ in range(10):
                with recording.step():
                    step()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 10 * 290 / 2  # a step has 290 ops, and the table of forward ops is still filling
