import itertools
import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recorder
from analyzer.findings.diff import steps
from tests.analyzer.diff import faulty_pairs, harmless_pairs
from tests.analyzer.diff.support import around, bf16, compare, record_pair, run_diff, train


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    return record_pair(lambda changed: around(F.gelu, bf16(changed)), tmp_path_factory.mktemp("rounded"), steps=3)


def test_close_names_the_first_bitwise_difference_and_the_growth(rounded):
    answer = compare(*rounded)
    assert (answer.verdict, answer.first, answer.steps) == ("close", None, 3)
    assert answer.first_bitwise.b.name == "aten.addmm.default" and "bfloat16" in answer.first_bitwise.explanation
    assert [row.step for row in answer.by_step] == [0, 1, 2]
    assert 0 < answer.by_step[0].parameters < answer.by_step[2].parameters < 0.01
    assert answer.by_module[0].module == "0" and 1e-4 < answer.by_module[0].distance < 0.02


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ((), 0),
        (("--exact",), 1),
        (("--rtol", "1e-5"), 1),
        (("--atol", "1e-6"), 1),
        (("--rtol", "0.5", "--atol", "1"), 0),
    ],
)
def test_tolerance_options(rounded, options, status):
    result = run_diff(*rounded, "--json", *options)
    first = json.loads(result.stdout)["first"]
    assert result.exit_code == status
    assert not status or (first["reason"], first["step"], first["phase"]) == ("rounding", 0, "forward")


def test_a_wide_tolerance_admits_a_changed_argument(tmp_path):
    paths = record_pair(faulty_pairs.approximate_gelu_in_bfloat16, tmp_path)
    assert compare(*paths, rtol=0.5).verdict == "close"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--steps", "1"), "as in 0:100"),
        (("--steps", "0:9"), "no step 9 in the trace; nearest: 0, 1, 2"),
        (("--rtol", "-1"), "not negative"),
        (("--atol", "nan"), "finite"),
        (("--exact", "--rtol", "1"), "cannot be combined"),
    ],
)
def test_bad_options(rounded, options, message):
    result = run_diff(*rounded, *options)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_one_trace_or_a_missing_one(rounded):
    assert "name a second run" in run_diff(rounded[0]).stderr
    result = run_diff(rounded[0], "absent.h5")
    assert result.exit_code == 2 and "absent.h5" in result.stderr


def test_steps_paired_by_hand(tmp_path):
    torch.manual_seed(0)
    recorder.record(around(F.gelu), tmp_path / "a.h5", steps=4)
    torch.manual_seed(0)
    resumed = around(F.gelu)
    resumed(), resumed()
    recorder.record(resumed, tmp_path / "b.h5", steps=2, first_step=100)
    paths = tmp_path / "a.h5", tmp_path / "b.h5"

    result = run_diff(*paths)
    assert result.exit_code == 2 and "a has 0 to 3 and b has 100 to 101; --steps 0:100" in result.stdout
    answer = compare(*paths, steps=(2, 100))
    assert (answer.verdict, answer.steps) == ("same", 2)
    assert answer.remarks == ("steps of a that were not compared: 0 to 1",)
    first = compare(*paths, steps=(1, 100)).first
    assert (first.reason, first.step, first.b.step) == ("input", 1, 100)


def test_unrelated_traces(tmp_path):
    def build(changed):
        if not changed:
            return around(F.gelu)
        model, x = harmless_pairs.convnet(), torch.rand(8, 3, 12, 12)
        return train(model, lambda: model(x).logsumexp(-1).sum(), torch.optim.Adam(model.parameters()))

    result = run_diff(*record_pair(build, tmp_path))
    assert result.exit_code == 2 and "do not align" in result.stdout


def test_a_cut_trace_is_never_the_same(tmp_path):
    torch.manual_seed(0)
    recorder.record(around(F.gelu), tmp_path / "a.h5", steps=2)
    torch.manual_seed(0)
    step = around(F.gelu)
    with recorder.Recorder(tmp_path / "b.h5") as recording:
        with recording.step():
            step()
        (tmp_path / "killed.h5").write_bytes((tmp_path / "b.h5").read_bytes())
    answer = compare(tmp_path / "a.h5", tmp_path / "killed.h5")
    assert answer.verdict == "inconclusive" and answer.gaps[0].startswith("b: ")


def test_only_one_run_raises(tmp_path):
    def step(fails):
        torch.ones(4).tanh()
        if fails:
            raise RuntimeError("out of memory")

    recorder.record(lambda: step(False), tmp_path / "a.h5")
    with pytest.raises(RuntimeError):
        recorder.record(lambda: step(True), tmp_path / "b.h5")
    first = compare(tmp_path / "a.h5", tmp_path / "b.h5").first
    assert first.reason == "structure" and "only b raised RuntimeError" in first.explanation


def test_saved_tensors_are_compared_element_by_element(tmp_path):
    def build(changed):
        x = torch.randn(64, 64)
        x[5, 7] += changed
        return x.tanh

    paths = record_pair(build, tmp_path, save_ops=["*tanh*"])
    found = compare(*paths).first.values.elements
    assert (found.differing, found.total, found.index) == (1, 4096, (5, 7))
    assert found.b - found.a == pytest.approx(1)
    assert "1 of 4,096 elements differ, most at [5, 7]" in run_diff(*paths).stdout


def test_one_wrong_element_under_rounding_needs_the_saved_tensors(tmp_path):
    def build(changed):
        x = torch.randn(512, 512)

        def step():
            if not changed:
                return (x * 2).tanh()
            doubled = x.bfloat16() + x.bfloat16()
            doubled[3, 4] += 4
            return doubled.tanh()

        return step

    assert compare(*record_pair(build, tmp_path, steps=1)).verdict == "close"
    saved = record_pair(build, tmp_path, steps=1, save_ops=["*tanh*"], overwrite=True)
    assert compare(*saved).first.values.elements.index == (3, 4)


def test_nondeterminism_within_rounding_is_named(tmp_path):
    calls = itertools.count()

    @torch.library.custom_op("diff_tests::unordered_sum", mutates_args=())
    def unordered_sum(x: torch.Tensor) -> torch.Tensor:
        return (x.flip(0) if next(calls) else x).sum(0)

    def build(changed):
        x = torch.rand(16, 64)
        return lambda: unordered_sum(x.sin()).cos()

    paths = record_pair(build, tmp_path, steps=1)
    assert compare(*paths).verdict == "close"
    first = compare(*paths, exact=True).first
    assert (first.reason, first.a.name) == ("kernel", "diff_tests.unordered_sum.default")


def test_set_up_and_source_changes_are_shown_as_plain_text(tmp_path):
    for name, seed, line in (("a", 1, "x.tanh() * 2"), ("b", 2, "x.tanh() * 3  # [red]\x1b[2J")):
        (tmp_path / name).mkdir()
        script = tmp_path / name / "train.py"
        script.write_text(f"import torch\nx = torch.ones(3)\ndef step():\n    return {line}\n")
        torch.manual_seed(seed)
        recorder.record(runpy.run_path(str(script))["step"], tmp_path / f"{name}.h5")
    shown = run_diff(tmp_path / "a.h5", tmp_path / "b.h5").stdout
    assert "`other` is 2 in a and 3 in b" in shown and "`seeds.torch` is 1 in a and 2 in b" in shown
    assert "-     return x.tanh() * 2\n   +     return x.tanh() * 3  # [red]\\x1b[2J" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("build", "step"),
    [
        (harmless_pairs.many_steps_of_relu_in_bfloat16, None),
        (harmless_pairs.fused_adam, None),
        (faulty_pairs.late_gain_after_steps_of_bfloat16, 6),
    ],
)
def test_steps_too_long_to_share_a_block(build, step, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "BLOCK_OPS", 1)
    answer = compare(*record_pair(build, tmp_path, steps=8))
    assert (answer.first and answer.first.step) == step and len(answer.by_step) == 8


def test_runs_that_parted_before_the_kept_steps(tmp_path):
    def build(changed):
        model, x = nn.Linear(4, 4), torch.randn(2, 4)
        return train(model, lambda: model(x).square().mean(), torch.optim.SGD(model.parameters(), 0.1 + 0.1 * changed))

    first = compare(*record_pair(build, tmp_path, steps=5, keep_last=2)).first
    assert (first.reason, first.step) == ("input", 3) and "when the step begins" in first.explanation


def test_exact_names_a_cast_there_and_back(tmp_path):
    paths = record_pair(lambda changed: around(lambda h: h.half().float() if changed else h), tmp_path)
    first = compare(*paths, exact=True).first
    assert (first.b.name, first.explanation) == ("aten._to_copy.default", "b rounds it to float16")


def test_an_update_that_the_scaler_skipped(tmp_path):
    first = compare(*record_pair(lambda changed: harmless_pairs.loss_scaling(changed, 2.0**30), tmp_path)).first
    assert first.step == 0 and "`GradScaler` skipped this update" in first.evidence[-1]
