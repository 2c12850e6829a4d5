"""What `record`, `Recorder`, `step`, `name` and `expected` put in a trace."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.data import DataLoader

import recorder
from analyzer.reading.saved import saved_array
from analyzer.reading.trace import Trace
from recorder.tracefile.schema import OperandFlag, OpFlag, Role, StepFlag, ValueFlag


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "run.h5"


def ops_of(path, family=None):
    with Trace(path) as trace:
        assert trace.gaps == ()
        ops = [step.op(index) for step in trace.steps() for index in range(len(step))]
    return [op for op in ops if family in (None, op.operator.family)]


def steps_of(path):
    with Trace(path) as trace:
        return trace.step_numbers[: trace.step_count]


def test_an_op_has_its_arguments_values_and_line(path):
    x = torch.tensor([[1.0, -2.0, 0.0], [4.0, 5.0, 6.0]], requires_grad=True)

    result = recorder.record(lambda: torch.add(x, x, alpha=0.5), path)

    (op,) = ops_of(path)
    assert torch.equal(result, 1.5 * x)
    assert (op.id, op.name, op.phase, op.arguments["alpha"]) == ("0:0", "aten.add.Tensor", "forward", 0.5)
    assert "torch.add(x, x" in op.location.code
    assert op.flags & OpFlag.GRAD_ENABLED
    assert op.input_flags[0] == OperandFlag.READ | OperandFlag.REQUIRES_GRAD
    assert (op.inputs[0].name, op.inputs[0].flags) == ("x", ValueFlag.OUTSIDE)
    summary = op.outputs[0].summary
    assert (summary.zero, summary.min, summary.max, summary.mean) == (1, -3, 9, 3.5)


def test_a_write_through_a_view_makes_a_new_version_of_the_base(path):
    def step():
        base = torch.ones(2, 3)
        base[1].mul_(5)
        return base.sum()

    recorder.record(step, path)

    made, write, read = (ops_of(path, family)[0] for family in ("ones", "mul", "sum"))
    assert made.outputs[0].storage == write.outputs[0].storage == read.inputs[0].storage
    assert (made.outputs[0].version, write.outputs[0].version, read.inputs[0].version) == (1, 2, 2)
    assert (write.outputs[0].offset, read.inputs[0].summary.mean) == (3, 3)


def test_batch_norm_statistics_are_written_although_the_schema_omits_it(path):
    norm = nn.BatchNorm1d(3)
    recorder.record(lambda: norm(torch.randn(5, 3)), path)

    written = {value.name: value for value in ops_of(path, "native_batch_norm")[0].outputs}
    assert written["running_mean"].summary.max == pytest.approx(norm.running_mean.max().item())


def test_backward_ops_lead_to_the_lines_that_anomaly_mode_gives(path):
    def forward():
        x = torch.ones(4, 4, requires_grad=True)
        a = x.exp()
        b = a.clone()
        b[0].mul_(a[1])
        c = b.clone().div_(a)
        return c.tanh().sum()

    with torch.autograd.set_detect_anomaly(True):
        pending, wanted = [forward().grad_fn], set()
    while pending:
        node = pending.pop()
        pending += [each for each, _ in node.next_functions if each]
        if "AccumulateGrad" not in node.name():
            line = [entry for entry in node.metadata["traceback_"] if "in forward" in entry][-1]
            wanted.add((node.name().split("::")[-1], line.splitlines()[1].strip()))

    recorder.record(lambda: forward().backward(), path)

    with Trace(path) as trace:
        nodes = [trace.step(0).node(index) for index in range(trace.step(0).rows("nodes"))]
    assert {(node.name, node.location.code) for node in nodes if node.leaf is None} == wanted
    assert all(node.received for node in nodes)


def test_modules_go_by_their_path_and_other_models_by_their_variable(path):
    generator = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    critic = nn.Sequential(nn.Linear(2, 1))
    extra = nn.Linear(1, 1)
    with recorder.Recorder(path) as rec:
        rec.name(extra, "probe")
        extra(critic(generator(torch.ones(1, 2)))).sum().backward()

    assert [op.module for op in ops_of(path, "addmm")] == ["0", "1.0", "critic.0", "probe"]
    assert {op.module for op in ops_of(path, "mm")} == {"0", "1.0", "critic.0", "probe"}
    with Trace(path) as trace:
        assert {"1.0.bias", "critic.0.weight", "probe.bias"} < {m.name for m in trace.step(0).marks(Role.GRADIENT)}


def test_a_method_called_directly_belongs_to_its_module_and_keeps_no_local_alive(path):
    class Model(nn.Module):
        def helper(self):
            big = torch.ones(3)
            alive = weakref.ref(big.untyped_storage())
            big.exp()
            del big
            return alive() is not None

    model = nn.ModuleDict({"part": Model()})

    assert recorder.record(lambda: model["part"].helper(), path) is False
    assert ops_of(path, "exp")[0].module == "part"


def test_a_named_tensor_keeps_its_name(path):
    recorder.record(lambda: recorder.name(torch.ones(2) * 3, "offsets").sum(), path)

    assert ops_of(path, "mul")[0].outputs[0].name == ops_of(path, "sum")[0].inputs[0].name == "offsets"


def test_name_step_and_expected_do_nothing_without_a_recorder():
    x = torch.ones(1)
    with recorder.step(), recorder.expected():
        assert recorder.name(x, "x") is x


def test_steps_end_at_updates_and_scaler_skips_but_not_at_micro_batches(path):
    model = nn.Linear(2, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    with recorder.Recorder(path, first_step=100):
        for size in (1.0, 1e38, 1.0):
            for _ in range(2):
                loss = model(torch.ones(1, 2)).sum() * size
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            loss.item()
        loss * 2

    assert steps_of(path) == [100, 101, 102]
    assert [op.step for op in ops_of(path, "addmm")] == [100, 100, 101, 101, 102, 102]


def test_with_no_optimizer_a_step_ends_when_the_model_is_called_again(path):
    model, criterion = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.MSELoss()
    with recorder.Recorder(path):
        for _ in range(3):
            criterion(model(torch.ones(1, 2)), torch.ones(1, 2))

    assert steps_of(path) == [0, 1, 2]


def test_a_closure_is_forward_and_clipping_is_optimizer(path):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.LBFGS([weight], max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = weight.cosh().sum()
        loss.backward()
        nn.utils.clip_grad_norm_([weight], 1.0)
        return loss

    with recorder.Recorder(path):
        optimizer.step(closure)

    phases = {family: {op.phase for op in ops_of(path, family)} for family in ("cosh", "sinh", "clamp", "dot")}
    assert phases == {"cosh": {"forward"}, "sinh": {"backward"}, "clamp": {"optimizer"}, "dot": {"optimizer"}}
    assert steps_of(path) == [0]


def test_random_ops_have_a_digest_of_the_generator(path):
    def step():
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            torch.rand(2)

    recorder.record(step, path)

    with Trace(path) as trace:
        first, second, third = trace.step(0).column("generators", "digest")
    assert first == third != second


def test_whole_tensors_are_saved_by_op_or_module(path):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)

    result = recorder.record(lambda: model(x).T.exp_(), path, save_modules="0", save_ops=["aten.exp*"])

    with Trace(path) as trace, torch.no_grad():
        step, (linear,), (exp,) = trace.step(0), ops_of(path, "addmm"), ops_of(path, "exp")
        assert np.array_equal(saved_array(step, linear.inputs[2]), model[0].weight.T)
        assert np.array_equal(saved_array(step, exp.inputs[0]), model(x).T)
        assert np.array_equal(saved_array(step, exp.outputs[0]), result)
        assert saved_array(step, ops_of(path, "tanh")[0].outputs[0]) is None


def test_inputs_are_saved_for_a_first_birth_and_for_bad_steps_only(path):
    is_bad = iter([False, False, True])
    recorder.record(lambda: (torch.ones(3) / 0).clamp(max=None if next(is_bad) else 1, min=0).sum(), path, steps=3)

    with Trace(path) as trace:
        saved = [saved_array(trace.step(op.step), op.inputs[0]) is not None for op in ops_of(path, "div")]
        assert all(trace.step(op.step).notes("witness", op.index) for op in ops_of(path, "div"))
    assert saved == [True, False, True]


def test_source_and_data_can_be_left_out(path):
    secret = torch.tensor([-1.0, -1234.5, -2000.0] * 9)
    recorder.record(lambda: secret.log().sum(), path, keep_source=False, keep_data=False)

    with Trace(path) as trace:
        step = trace.step(0)
        assert not (trace.notes("source") or step.notes("tensor") or step.op(0).location.code)
        assert np.isnan(step.op(0).inputs[0].summary.samples).all()
        assert step.notes("witness")[0].facts["operands"] == [{"input": 0, "number": None}]


@pytest.mark.parametrize("error", [ValueError("no luck"), KeyboardInterrupt()])
def test_an_exception_is_kept_in_a_sealed_trace_and_propagates(path, error):
    def step():
        torch.ones(1).exp()
        raise error

    with pytest.raises(type(error)) as caught:
        recorder.record(step, path)

    assert caught.value is error
    with Trace(path) as trace:
        assert (trace.file.state, trace.op_count, trace.gaps) == ("sealed", 2, ())
        assert (trace.exception["type"], trace.exception["message"]) == (type(error).__name__, str(error))
        assert trace.texts.stack(trace.exception["stack"])[-1].code == "raise error"
        assert trace.step(0).flags & StepFlag.RAISED


def test_an_op_that_raises_is_recorded(path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        recorder.record(lambda: torch.ones(2, 3) @ torch.ones(2, 3), path)

    assert ops_of(path, "mm")[0].flags & OpFlag.RAISED


def test_nothing_is_left_behind(path):
    engine, model = torch.autograd._engine_run_backward, nn.Linear(2, 2)
    alive = weakref.ref(model)
    with recorder.Recorder(path):
        model(torch.ones(2)).sum().backward()
        del model
        gc.collect()
        assert alive() is None

    assert torch.autograd._engine_run_backward is engine
    assert _get_current_dispatch_mode() is None
    assert not optimizer_module._global_optimizer_pre_hooks and not optimizer_module._global_optimizer_post_hooks


@pytest.mark.filterwarnings("ignore")
def test_forked_workers_and_other_threads_are_not_recorded(path):
    def train_elsewhere():
        weight = nn.Parameter(torch.ones(1))
        weight.sin().sum().backward()
        torch.optim.SGD([weight], 0.1).step()

    with recorder.Recorder(path):
        thread = threading.Thread(target=train_elsewhere)
        thread.start()
        thread.join()
        loader = DataLoader(range(4), 2, collate_fn=lambda rows: torch.tensor(rows).sin(), num_workers=1)
        total = sum(batch.sum().item() for batch in loader)

    assert total == pytest.approx(np.sin(np.arange(4)).sum())
    with Trace(path) as trace:
        families = [step.op(index).operator.family for step in trace.steps() for index in range(len(step))]
        assert ("sin" in families, families.count("sum")) == (False, 2)
        assert ["a backward pass ran on another thread" in gap for gap in trace.gaps] == [True]


def test_an_existing_trace_is_moved_aside(path):
    for size in (1, 2, 3):
        recorder.record(lambda size=size: torch.ones(size), path)

    assert [ops_of(f"{path}{suffix}")[0].outputs[0].shape for suffix in (".1", ".2", "")] == [(1,), (2,), (3,)]


@pytest.mark.parametrize(
    ("where", "options", "error", "words"),
    [
        ("missing/run.h5", {}, recorder.TraceError, "missing"),
        ("run.h5", {"overwite": True}, TypeError, "did you mean `overwrite`"),
        ("run.h5", {"steps": 0}, ValueError, "steps"),
        ("run.h5", {"tensor_budget": "1GB"}, TypeError, "tensor_budget"),
        ("run.h5", {"save_ops": 3}, TypeError, "save_ops"),
    ],
)
def test_a_bad_path_or_option_fails_before_the_first_step(tmp_path, where, options, error, words):
    calls = []
    with pytest.raises(error, match=words):
        recorder.record(lambda: calls.append(1), tmp_path / where, **options)

    assert calls == [] and list(tmp_path.iterdir()) == []


def test_a_fault_of_the_recorder_is_a_gap_and_training_goes_on(path):
    class Awkward(nn.Linear):
        def named_modules(self, *args, **kwargs):
            raise OSError("not today")

    model = Awkward(2, 2)
    with pytest.warns(recorder.RecorderWarning, match="not today") as warnings:
        result = recorder.record(lambda: model(torch.ones(2)), path, steps=2)

    assert len(warnings) == 1 and torch.equal(result, model(torch.ones(2)))
    with Trace(path) as trace:
        assert "not today" in trace.gaps[0]


@pytest.mark.parametrize(
    ("source", "name"),
    [("# coding: latin-1\ntorch.ones(1)  # é\n".encode("latin-1"), "é dir.py"), (b"\ntorch.ones(1) # \xff\n", "a.py")],
)
def test_source_that_is_not_utf8(path, source, name):
    (path.parent / name).write_bytes(source)
    code = compile("\ntorch.ones(1)", str(path.parent / name), "exec")

    recorder.record(lambda: exec(code), path)

    assert ops_of(path)[0].location.code.startswith("torch.ones(1)")


def test_notebook_cells_and_code_with_no_file(path):
    import linecache

    cell = "<ipython-input-7-abc>"
    linecache.cache[cell] = (14, None, ["torch.ones(1)\n"], cell)  # as IPython registers a cell

    recorder.record(lambda: [exec(compile("torch.ones(1)", file, "exec")) for file in (cell, "<string>")], path)

    assert [(op.location.file, op.location.code) for op in ops_of(path)] == [(cell, "torch.ones(1)"), ("<string>", "")]


def test_a_root_is_not_named_like_one_of_its_parts(path):
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.Tanh()

        def forward(self, x):
            return self.model(x).exp()

    model = Language()
    recorder.record(lambda: model(torch.ones(2)), path)

    assert [ops_of(path, family)[0].module for family in ("tanh", "exp")] == ["model", "Language"]
