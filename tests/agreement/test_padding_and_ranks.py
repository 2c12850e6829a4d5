"""A harmless nan stays harmless beside padding from `empty`, and after it has come from another rank."""

import math

import pytest
import torch
import torch._dynamo  # or each forked rank imports it for its optimizer
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import recorder
from analyzer.findings.first_bad.masks import MAX_ELEMENTS
from tests.support.ranks import RANKS, needs_ranks, on_ranks
from tests.support.scripts import own_settings
from tests.support.traces import analyse
from tests.support.ways import in_every_way, run

OVERFLOW_STEP, FAULT_STEP, ODD_RANK = 1, 3, 1
SMALL, TOO_LARGE_TO_MAP = 4, MAX_ELEMENTS + 1


def padded(flat):
    torch.use_deterministic_algorithms(True)  # so that unwritten memory holds nan
    return torch.cat([flat, torch.empty(RANKS - len(flat) % RANKS)])


def own_part(shard, size):
    return shard[: size - len(shard) * dist.get_rank()]


def all_reduce(gradient):
    dist.all_reduce(flat := padded(gradient))
    return flat[: len(gradient)]


def functional_all_reduce(gradient):
    return functional.all_reduce(padded(gradient), "sum", dist.group.WORLD).wait()[: len(gradient)]


def reduce_scatter(gradient):
    flat = padded(gradient)
    dist.reduce_scatter_tensor(shard := torch.zeros(len(flat) // RANKS), flat)
    return own_part(shard, len(gradient))


def reduce_scatter_of_a_list(gradient):
    parts = list(padded(gradient).chunk(RANKS))
    dist.reduce_scatter(shard := torch.zeros_like(parts[0]), parts)
    return own_part(shard, len(gradient))


def all_gather(gradient):
    flat = padded(gradient)
    dist.all_gather_into_tensor(gathered := torch.zeros(RANKS * len(flat)), flat)
    return gathered.view(RANKS, -1)[:, : len(gradient)]


def all_gather_into_a_list(gradient):
    flat = padded(gradient)
    dist.all_gather(gathered := [torch.zeros_like(flat) for _ in range(RANKS)], flat)
    return torch.cat([each[: len(gradient)] for each in gathered])


def unpadded(gradient):
    dist.all_reduce(summed := gradient.clone())
    return summed


EXCHANGES = [
    all_reduce,
    functional_all_reduce,
    reduce_scatter,
    reduce_scatter_of_a_list,
    all_gather,
    all_gather_into_a_list,
    unpadded,
]


def train_on_ranks(folder, exchange, size=SMALL, has_fault=False):
    """One rank's scaled gradient overflows, and becomes nan. Each rank tests what it receives, as a framework does."""

    def program(rank):
        weight, scaler, overflows = nn.Parameter(torch.ones(size)), torch.amp.GradScaler("cpu"), []
        optimizer = torch.optim.SGD([weight], 0.1)
        with recorder.Recorder("run.h5"):
            for step in range(FAULT_STEP + 1):
                optimizer.zero_grad()
                factor = 1e36 if (rank, step) == (ODD_RANK, OVERFLOW_STEP) else 1.0
                amounts = torch.full((size,), -1.0 if has_fault and (rank, step) == (ODD_RANK, FAULT_STEP) else 1.0)
                features = amounts.log()  # culprit
                scaler.scale((weight * features).mean() * factor).backward()
                received = exchange(weight.grad)
                overflows.append(not (received * weight[0]).sum().isfinite())
                dist.all_reduce(weight.grad)
                scaler.step(optimizer)
                scaler.update()
        return overflows

    overflows, warnings = on_ranks(folder, program)
    assert not any(warnings)
    return overflows[0], analyse(folder / "run.h5")


def causes(answer):
    return {each.cause for each in (answer.culprit, *answer.others, *answer.noticed) if each}


@needs_ranks
@pytest.mark.parametrize(("exchange", "size"), [*((each, SMALL) for each in EXCHANGES), (all_reduce, TOO_LARGE_TO_MAP)])
def test_one_ranks_skipped_overflow_is_healthy_on_all(exchange, size, tmp_path, capfd):
    overflows, answer = train_on_ranks(tmp_path, exchange, size)

    assert overflows == [False, True, False, False]
    assert (answer.verdict, causes(answer)) == ("clean", {"overflow"})
    assert "went bad" not in capfd.readouterr().err


@needs_ranks
@pytest.mark.parametrize(("exchange", "size"), [(reduce_scatter, SMALL), (all_reduce, TOO_LARGE_TO_MAP)])
def test_a_fault_after_it_is_the_only_harmful_source(exchange, size, tmp_path):
    _, answer = train_on_ranks(tmp_path, exchange, size, has_fault=True)

    op = answer.culprit.op
    assert (op.step, op.rank, answer.others) == (FAULT_STEP, ODD_RANK, ())
    assert "# culprit" in op.location.code


@needs_ranks
@pytest.mark.parametrize("exchange", EXCHANGES[:-1])
def test_padding_that_is_read_after_a_collective_is_blamed(exchange, tmp_path):
    def forgets_to_cut(gradient):
        return exchange(padded(gradient))

    _, answer = train_on_ranks(tmp_path, forgets_to_cut)

    assert (answer.culprit.cause, answer.culprit.op.step) == ("uninitialised", 0)


@needs_ranks
@pytest.mark.parametrize("size", [SMALL, TOO_LARGE_TO_MAP])
@pytest.mark.parametrize("is_cut", [True, False])
def test_a_nan_from_infs_that_cancel_is_told_from_padding(is_cut, size, tmp_path):
    def program(rank):
        weight, scaler = nn.Parameter(torch.ones(size)), torch.amp.GradScaler("cpu")
        with recorder.Recorder("run.h5"):
            scaler.scale((weight - 1).sum() * (rank - 1) * (1e36 if is_cut else 1)).backward()
            received = all_reduce(weight.grad if is_cut else padded(weight.grad))
            is_finite = bool((received * weight[0]).sum().isfinite())
            scaler.step(torch.optim.SGD([weight], 0.1))
            scaler.update()
        return is_finite

    are_finite, _ = on_ranks(tmp_path, program)

    answer = analyse(tmp_path / "run.h5")
    assert not any(are_finite)
    assert (answer.verdict, causes(answer)) == (("clean", {"overflow"}) if is_cut else ("bad", {"uninitialised"}))


@needs_ranks
@in_every_way
@pytest.mark.parametrize("has_fault", [False, True])
def test_ddp_may_log_the_norm_of_one_ranks_skipped_overflow(has_fault, way, tmp_path, capfd):
    def program(rank):
        model, scaler = nn.parallel.DistributedDataParallel(nn.Linear(2, 1)), torch.amp.GradScaler("cpu")
        optimizer, norms = torch.optim.SGD(model.parameters(), 0.1), []

        def step(number):
            optimizer.zero_grad()
            amounts = torch.full((2,), -1.0 if has_fault and (rank, number) == (ODD_RANK, FAULT_STEP) else 1.0)
            features = amounts.log()  # culprit
            loss = model(features).sum() * (1e36 if (rank, number) == (ODD_RANK, OVERFLOW_STEP) else 1.0)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            scaler.step(optimizer)
            scaler.update()
            return loss

        run(way, step, [model, optimizer, scaler], range(FAULT_STEP + 1), "run.h5")
        return math.isnan(norms[OVERFLOW_STEP])

    saw_nan, warnings = on_ranks(tmp_path, program)

    answer = analyse(tmp_path / "run.h5")
    assert all(saw_nan) and not any(warnings)
    assert (answer.verdict, answer.gaps) == ("bad" if has_fault else "clean", ())
    assert not has_fault or (answer.culprit.op.step, answer.culprit.op.rank) == (FAULT_STEP, ODD_RANK)
    assert f"step {OVERFLOW_STEP} went bad" not in capfd.readouterr().err


@needs_ranks
def test_a_gathered_nan_is_followed_to_the_rank_whose_part_was_used(tmp_path):
    def program(rank):
        model = nn.Linear(2, 2)
        with recorder.Recorder("run.h5"):
            features = torch.full((2,), -1.0).log()
            dist.all_gather_into_tensor(gathered := torch.zeros(2 * RANKS), features)
            model(gathered[-2:]).sum().backward()

    on_ranks(tmp_path, program)

    assert analyse(tmp_path / "run.h5").culprit.op.rank == RANKS - 1


def broadcast(sent):
    dist.broadcast(received := sent if dist.get_rank() == ODD_RANK else torch.zeros_like(sent), ODD_RANK)
    return received


def message(sent):
    received = torch.zeros_like(sent)
    if dist.get_rank() == ODD_RANK:
        dist.send(sent, 0)
    elif dist.get_rank() == 0:
        dist.recv(received, ODD_RANK)
    return received


@needs_ranks
@pytest.mark.parametrize("deliver", [broadcast, message])
def test_of_two_nans_that_were_sent_the_one_that_was_used_is_blamed(deliver, tmp_path):
    def program(rank):
        model = nn.Linear(2, 2)
        with recorder.Recorder("run.h5"):
            unused = torch.full((2,), -1.0).sqrt()
            used = torch.full((2,), -1.0).log()  # culprit
            received = deliver(torch.cat([unused, used]))
            if rank == 0:
                model(received[2:]).sum().backward()

    on_ranks(tmp_path, program)

    answer = analyse(tmp_path / "run.h5")
    assert (answer.culprit.op.rank, answer.others) == (ODD_RANK, ())
    assert "# culprit" in answer.culprit.op.location.code


@pytest.mark.parametrize(("kept", "cause"), [(3, None), (4, "uninitialised")])
def test_padding_beside_a_missing_label_is_harm_only_if_it_is_read(kept, cause, tmp_path, capsys):
    model, labels = nn.Linear(1, 1), torch.tensor([1.0, math.nan, 2.0])
    with own_settings(), recorder.Recorder(tmp_path / "run.h5"), torch.no_grad():
        errors = padded(labels)[:kept] - model(torch.ones(1))
        errors.tolist()

    answer = analyse(tmp_path / "run.h5")
    assert (answer.verdict, answer.culprit and answer.culprit.cause) == ("bad" if cause else "clean", cause)
    assert "went bad" not in capsys.readouterr().err


def test_padding_that_is_read_alone_is_announced_after_a_doubtful_time(tmp_path, capsys):
    model = nn.Linear(1, 1)
    with own_settings(), recorder.Recorder(tmp_path / "run.h5"), torch.no_grad():
        for labels, kept in ((torch.tensor([1.0, math.nan, 2.0]), 3), (torch.ones(3), 4)):
            (padded(labels)[:kept] - model(torch.ones(1))).tolist()

    assert analyse(tmp_path / "run.h5").culprit.cause == "uninitialised"
    assert capsys.readouterr().err.count("went bad") == 1
