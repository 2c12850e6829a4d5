"""One launch of three gloo ranks records every scenario of ranks.py."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from analyzer.reading.run import Run
from recorder.tracefile.schema import OperandFlag, ValueFlag
from tests.support import ROOT
from tests.support.traces import analyse, ops_of

SCRIPT = Path(__file__).with_name("ranks.py")
HEALTHY = ["ddp", "ddp_views", "fsdp", "tensor_parallel", "compressed", "fsdp_batched", "every_collective"]
FAULTY = [f"{name}_fault" for name in HEALTHY[:5]] + ["ddp_views_fault_batched", "fsdp_fault_batched"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment["MALLOC_PERTURB_"] = "256"  # glibc fills new memory with nan, so reading a result too early shows
    done = subprocess.run(
        [sys.executable, SCRIPT, folder], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.stdout.splitlines()[-1:] == ["[0, -9, 0]"], done.stderr
    return folder


def collectives(run):
    """By group and sequence number: each rank's op, and the ranks that its note names."""
    found = defaultdict(dict)
    for rank, trace in run.traces.items():
        for step in trace.steps():
            for note in step.notes("collective"):
                calls = found[note.facts["group"], note.facts["sequence"]]
                assert rank not in calls
                calls[rank] = step.op(note.op), note.facts["ranks"]
    return found


def contributions(op):
    return [value for value, flags in zip(op.inputs, op.input_flags, strict=True) if flags & OperandFlag.READ]


@pytest.mark.parametrize(
    "name",
    [*HEALTHY, *FAULTY, "overflowing_sum", pytest.param("compiled_collective", marks=pytest.mark.stays_compiled)],
)
def test_results_are_bitwise_unchanged(folder, name):
    assert [(folder / f"{name}.rank{rank}.same").read_text() for rank in range(3)] == ["True"] * 3


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_clean(folder, name):
    finding = analyse(folder / f"{name}.h5")

    assert (finding.verdict, finding.gaps, finding.harmless) == ("clean", (), ())


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_traced_to_its_rank_step_and_line(folder, name):
    finding = analyse(folder / f"{name}.h5")

    op = finding.culprit.op
    assert (op.rank, op.step, op.operator.name, op.module) == (2, 5, "aten.log.default", "1")
    assert op.location.code.endswith("# the fault")
    assert (finding.gaps, finding.others) == ((), ())


@pytest.mark.parametrize("name", FAULTY)
def test_another_rank_alone_does_not_take_the_blame(folder, name):
    finding = analyse(folder / f"{name}.rank0.h5")

    assert finding.gaps
    assert finding.culprit is None or "collective" in finding.culprit.op.operator.traits


def test_a_sum_that_overflows_is_the_culprit(folder):
    culprit = analyse(folder / "overflowing_sum.h5").culprit

    assert (culprit.op.operator.name, culprit.kind) == ("c10d.allreduce_.default", "inf")
    assert culprit.op.location.code.endswith("# the sum")


@pytest.mark.stays_compiled
def test_a_collective_inside_a_compiled_region_is_followed(folder):
    finding = analyse(folder / "compiled_collective.h5")

    op = finding.culprit.op
    assert (op.rank, op.operator.name, finding.others) == (2, "compiled.region", ())
    assert op.location.code.endswith("# the call")


@pytest.mark.parametrize("name", HEALTHY)
def test_every_collective_is_found_on_all_of_its_ranks(folder, name):
    with Run([folder / f"{name}.h5"]) as run:
        found = collectives(run)

    assert len(found) >= 7
    for calls in found.values():
        assert all(sorted(ranks) == sorted(calls) for _, ranks in calls.values())
        names = {op.operator.name for op, _ in calls.values()}
        assert len(names) == 1 or names == {"c10d.send.default", "c10d.recv_.default"}
        for op, _ in calls.values():
            assert "collective" in op.operator.traits
            assert all(value.flags & ValueFlag.PENDING for value in op.outputs)
            assert all(value.summary for value in contributions(op))


def test_gathered_parameters_are_named_after_their_shards(folder):
    with Run([folder / "fsdp.h5"]) as run:
        first_layer = next(op for op in ops_of(run.trace(0).step(1)) if op.operator.name == "aten.addmm.default")

    assert first_layer.inputs[0].name == "0.bias (gathered)"


def test_only_what_a_rank_sends_is_read(folder):
    with Run([folder / "every_collective.h5"]) as run:
        sent = [
            (
                calls[min(calls)][0].operator.name.split(".")[1],
                {rank: [value.summary.mean for value in contributions(op)] for rank, (op, _) in calls.items()},
            )
            for calls in collectives(run).values()
        ]

    assert ("allreduce_", {0: [1], 1: [2], 2: [3]}) in sent
    assert ("allgather_", {0: [1], 1: [2], 2: [3]}) in sent
    assert ("broadcast_", {0: [], 1: [2], 2: []}) in sent
    assert ("broadcast_", {1: [], 2: [3]}) in sent
    assert ("broadcast", {0: [], 1: [], 2: [3]}) in sent
    assert ("scatter_", {0: [7, 7, 7], 1: [], 2: []}) in sent
    assert ("recv_", {0: [], 2: [3]}) in sent


def test_a_result_is_measured_when_it_is_read(folder):
    with Run([folder / "every_collective.h5"]) as run:
        ops = ops_of(run.trace(0).step(0))

    results = [op for op in ops if op.operator.name == "aten.add.Tensor"]
    assert len(results) == 15
    assert all(op.inputs[0].summary == op.outputs[0].summary for op in results)
    assert next(op for op in ops if op.operator.name == "c10d.allreduce_.default").outputs[0].summary.mean == 6
    assert next(op for op in ops if op.operator.name == "c10d.reduce_.default").outputs[0].summary is None


@pytest.mark.parametrize("name", ["late_start", "late_start_counted_by_backend"])
def test_sequence_numbers_match_when_a_rank_missed_steps(folder, name):
    with Run([folder / f"{name}.h5"]) as run:
        sent = [[op.inputs[0].summary.mean for op, _ in calls.values()] for calls in collectives(run).values()]

    assert sent == [[half / 2] * (2 if half < 4 else 3) for half in range(8)]


def test_the_calls_of_a_coalesced_group_are_told_apart(folder):
    with Run([folder / "coalesced.h5"]) as run:
        sent = [[op.inputs[0].summary.mean for op, _ in calls.values()] for calls in collectives(run).values()]

    assert sent == [[call] * (2 if call < 3 else 3) for call in range(7)]


def test_killing_a_rank_leaves_every_trace_readable(folder):
    with Run([folder / "killed.h5"]) as run:
        assert [trace.file.closed for trace in run.traces.values()] == [True, False, True]
        for trace in run.traces.values():
            assert all(trace.step(number).notes("collective") for number in range(3))

    finding = analyse(folder / "killed.h5")
    assert finding.verdict == "inconclusive"
    assert any(gap.startswith("rank 1:") for gap in finding.gaps)
