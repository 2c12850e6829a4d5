"""`on_bad` and `watch` among several ranks."""

import socket
from contextlib import suppress

import pytest
import torch
from torch import nn

import recorder
from analyzer.reading.trace import Trace
from tests.support.ranks import RANKS, in_processes, needs_ranks, on_ranks
from tests.support.training import analyze, notes, step_numbers

pytestmark = needs_ranks


class Replica:
    def __init__(self, wrapper="ddp"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 6), nn.Dropout(0.2), nn.Linear(6, 3))
        if wrapper == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        else:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model, mesh=init_device_mesh("cpu", (RANKS,)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def step(self, amounts, offset=0.0):
        self.optimizer.zero_grad()
        logs = amounts.log()  # culprit
        loss = self.model(logs).square().mean() + offset
        loss.backward()
        self.optimizer.step()
        return loss

    def watch(self, **options):
        return recorder.watch(self.step, "run.h5", state=[self.model, self.optimizer], **options)

    def weights(self):
        return [getattr(each, "to_local", each.detach)().tolist() for each in self.model.parameters()]


def amounts(rank, step, bad_step=5):
    return torch.full((2, 3), -1.0 if (rank, step) == (2, bad_step) else 2.0 + rank + step)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_all_ranks_rewind_and_raise_together(tmp_path, wrapper):
    def program(rank):
        replica = Replica(wrapper)
        with pytest.raises(recorder.BadStep) as bad, replica.watch() as step:
            for number in range(8):
                step(amounts(rank, number))
        return bad.value.step, "nan" in str(replica.weights())

    results, said = on_ranks(tmp_path, program)
    assert results == ([5, False],) * RANKS
    assert not any(said)
    culprit = analyze("first-bad", tmp_path / "run.h5")["culprit"]
    assert (culprit["rank"], culprit["step"]) == (2, 5)
    assert culprit["location"]["code"].endswith("# culprit")


@pytest.mark.parametrize("bad_step", [0, 2])
def test_validation_between_calls_leaves_fsdp_gathered(tmp_path, bad_step):
    def program(rank):
        def validate(replica):
            with torch.no_grad():
                replica.model(torch.ones(2, 3))

        reference, replica = Replica("fsdp"), Replica("fsdp")
        validate(replica)
        with replica.watch(on_bad="skip") as step:
            for number in range(4):
                validate(replica)
                torch.manual_seed(number)
                step(amounts(rank, number, bad_step))
        for number in sorted({0, 1, 2, 3} - {bad_step}):
            torch.manual_seed(number)
            reference.step(amounts(rank, number, None))
        return replica.weights() == reference.weights()

    results, said = on_ranks(tmp_path, program)
    assert results == (True,) * RANKS
    assert [len(messages) for messages in said] == [0] * RANKS
    assert [part["parameters"] for part in notes(tmp_path / "run.rank0.h5", "history")][-1] == [
        f"{layer}.{name}" for layer in (0, 2) for name in ("weight", "bias")
    ]


@pytest.mark.parametrize("api", ["watch", "Recorder", "function"])
def test_harm_that_only_one_rank_sees_is_skipped_by_all(tmp_path, api):
    def program(rank):
        def arguments(number):  # the offset reaches no gradient, so no collective spreads it
            return amounts(rank, number, None), float("inf" if (rank, number) == (1, 2) else 0)

        reference = Replica()
        for number in range(5):
            torch.manual_seed(number)
            if number != 2:
                reference.step(*arguments(number))
        replica = Replica()
        on_bad = (lambda bad: "skip" if rank == 0 else None) if api == "function" else "skip"
        with replica.watch(on_bad=on_bad) if api == "watch" else recorder.Recorder("run.h5", on_bad=on_bad) as run:
            for number in range(5):
                torch.manual_seed(number)
                (run if api == "watch" else replica.step)(*arguments(number))
        return replica.weights() == reference.weights()

    results, said = on_ranks(tmp_path, program)
    assert results == (True,) * RANKS
    assert not any(said)
    assert 2 in step_numbers(tmp_path / "run.rank0.h5")


def test_a_rank_that_does_not_watch_causes_no_hang(tmp_path):
    def program(rank):
        replica = Replica()
        if rank == 0:
            for number in range(4):
                replica.step(amounts(rank, number, 2))
            return
        with replica.watch(on_bad="skip", rank_timeout=0.5) as step:
            for number in range(4):
                step(amounts(rank, number, 2))

    _, said = on_ranks(tmp_path, program)
    assert [len(messages) for messages in said] == [0, 1, 1]
    assert "did not answer" in said[1][0]
    assert any("not every rank" in gap for gap in analyze("info", tmp_path / "run.rank1.h5")["gaps"])


def test_ranks_that_raise_or_leave_are_not_waited_for(tmp_path):
    def program(rank):
        weight = nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], 0.1)

        def local_step(number):
            if (rank, number) == (1, 1):
                raise MemoryError
            optimizer.zero_grad()
            (weight * (float("nan") if (rank, number) == (0, 2) else 1)).sum().backward()
            optimizer.step()

        with recorder.watch(local_step, "run.h5", state=[optimizer], on_bad="skip", rank_timeout=600) as step:
            for number in range(4 if rank == 2 else 6):
                with suppress(MemoryError):
                    step(number)
        return round((1 - weight.item()) * 10)

    updates, said = on_ranks(tmp_path, program)
    assert updates == (5, 4, 3)
    assert "has stopped recording" in said[0][0]


def record_before_the_group_exists(path):
    recorder.record(lambda: torch.ones(1).exp(), path)


def test_run_id_is_shared_by_ranks_and_differs_between_static_launches(tmp_path):
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"

    def torchrun(path):
        rendezvous = {"rdzv_backend": "static", "rdzv_endpoint": endpoint, "rdzv_configs": {"rank": 0}}
        config = LaunchConfig(1, 1, 2, run_id="none", start_method="fork", max_restarts=0, **rendezvous)
        elastic_launch(config, record_before_the_group_exists)(path)

    headers = []
    for launch in ("first", "second"):
        (tmp_path / launch).mkdir()
        in_processes(torchrun, (tmp_path / launch / "run.h5",))
        for rank in range(2):
            with Trace(tmp_path / launch / f"run.rank{rank}.h5") as trace:
                headers.append(trace.file.header)
    assert [(header["rank"], header["world_size"]) for header in headers] == [(0, 2), (1, 2)] * 2
    assert headers[0]["run_id"] == headers[1]["run_id"] != headers[2]["run_id"] == headers[3]["run_id"]


def test_pdb_is_refused_among_ranks(path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="other ranks"):
        recorder.record(print, path, on_bad="pdb")
