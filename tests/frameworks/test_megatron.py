"""Megatron Core's own optimizer, scaler, DDP and pipeline steps. Only its hard-coded device is swapped for the CPU."""

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import ChainedOptimizer, Float16OptimizerWithFloat16Params, OptimizerConfig
from megatron.core.optimizer.grad_scaler import DynamicGradScaler
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import TransformerConfig
from torch import nn

from tests.support.processes import steps_in
from tests.support.ways import blamed, in_every_way, train

with_and_without_ddp = pytest.mark.parametrize("has_ddp", [False, True])
with_and_without_release = pytest.mark.parametrize("releases", [False, True])


def on_the_cpu(factory):
    return lambda *args, device=None, **kwargs: factory(*args, **kwargs)


@pytest.fixture(autouse=True)
def megatron(one_rank, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(
        torch.Tensor, "type", lambda self: torch._C.TensorBase.type(self).replace("torch.", "torch.cuda.")
    )
    for factory in (torch.tensor, torch.zeros):
        monkeypatch.setattr(torch, factory.__name__, on_the_cpu(factory))
    parallel_state.initialize_model_parallel()
    torch.use_deterministic_algorithms(True)  # so that unwritten memory holds nan
    yield
    torch.use_deterministic_algorithms(False)
    parallel_state.destroy_model_parallel()


class Training:
    def __init__(self, *, has_ddp=False, releases=False, dtype=torch.float16, scale=2.0**18):
        torch.manual_seed(0)
        self.dtype, self.has_ddp, self.skips = dtype, has_ddp, 0
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
        self.config = TransformerConfig(num_layers=1, num_attention_heads=1, deallocate_pipeline_outputs=releases)
        if has_ddp:
            self.model = DistributedDataParallel(self.config, DistributedDataParallelConfig(), self.model)
        self.optimizer = ChainedOptimizer([self._optimizer(self.model.parameters(), scale)])
        self.config.grad_scale_func = self.optimizer.scale_loss
        self.state = [self.model]

    def _optimizer(self, parameters, scale):
        is_half = self.dtype is torch.float16
        scaler = DynamicGradScaler(scale, 1.0, 2.0, 0.5, 1000, 1) if is_half else None
        config = OptimizerConfig(fp16=is_half, bf16=not is_half, clip_grad=0.0)
        return Float16OptimizerWithFloat16Params(torch.optim.AdamW(parameters, 1e-3), config, scaler, None)

    def step(self, batch):
        amounts, weight = batch
        if self.has_ddp:
            self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        for half in amounts.chunk(2):
            features = half.log()
            prediction = self.model(features.to(self.dtype)).float()
            spread = (prediction * weight).abs().sqrt()
            loss = (prediction - 3).square().mean() + spread.mean() / 100
            schedules.deallocate_output_tensor(loss, self.config.deallocate_pipeline_outputs)
            schedules.backward_step(None, loss, None, None, self.config)
        self.skips += not self.optimizer.step()[0]

    def everything(self):
        return str([parameter.tolist() for parameter in self.model.parameters()]), float(
            self.optimizer.get_loss_scale()
        )


def batches(count, *, bad_forward=(), bad_backward=()):
    generator = torch.Generator().manual_seed(1)
    amounts = [(torch.rand(4, 8, generator=generator) + 1) * (-1 if n in bad_forward else 1) for n in range(count)]
    return [(amounts[n], float(n not in bad_backward)) for n in range(count)]


def unrecorded(training, data):
    for batch in data:
        training.step(batch)
    return training.everything()


@in_every_way
@with_and_without_ddp
@with_and_without_release
def test_skipped_overflows_are_healthy(way, has_ddp, releases, path, capsys):
    training, plain = (Training(has_ddp=has_ddp, releases=releases) for _ in range(2))

    answer = train(way, training.step, training.state, batches(9), path)

    assert 0 < training.skips < 9
    assert (answer.verdict, answer.gaps) == ("clean", ())
    assert "went bad" not in capsys.readouterr().err
    assert training.everything() == unrecorded(plain, batches(9))
    assert way != "recorded" or steps_in(path) == list(range(9))


@in_every_way
@with_and_without_ddp
@with_and_without_release
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_nan_loss_gets_its_step_and_line(way, has_ddp, releases, dtype, path):
    data = batches(9, bad_forward=[7])
    training, plain = (Training(has_ddp=has_ddp, releases=releases, dtype=dtype) for _ in range(2))

    answer = train(way, training.step, training.state, data, path)

    assert answer.verdict == "bad"
    if way == "taped" and has_ddp:
        assert answer.culprit is None and "Megatron's DDP" in " ".join(answer.remarks)
    else:
        assert blamed(answer) == (7, "forward", "features = half.log()")
    assert training.everything() == unrecorded(plain, data)


@in_every_way
@with_and_without_ddp
def test_a_nan_gradient_that_no_scale_cures_is_bad(way, has_ddp, path, capsys):
    training = Training(has_ddp=has_ddp, releases=True, scale=4.0)

    answer = train(way, training.step, training.state, batches(35, bad_backward=range(2, 35)), path)

    assert answer.verdict == "bad"
    assert "stays non-finite" in capsys.readouterr().err
    if not (way == "taped" and has_ddp):
        assert blamed(answer)[1:] == ("backward", "spread = (prediction * weight).abs().sqrt()")
