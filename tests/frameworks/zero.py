"""A small model under the real DeepSpeed, on the CPU."""

import logging
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

# DeepSpeed allows float16 only on some processors, and would compile a kernel for its collectives.
type(get_accelerator()).is_fp16_supported = lambda self: True
type(get_accelerator()).supported_dtypes = lambda self: [torch.float32, torch.float16, torch.bfloat16]
deepspeed.comm.torch.build_shm_op = lambda: None
logging.getLogger("DeepSpeed").setLevel("ERROR")

FORWARD_FAULT = "features = amounts.log()"
BACKWARD_FAULT = "spread = (prediction * weight).abs().sqrt()"


def start_engine(model, optimizer, stage, dtype, micro_batches, scale_power):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": micro_batches,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "fp16": {"enabled": dtype is torch.float16, "initial_scale_power": scale_power, "hysteresis": 1},
        "bf16": {"enabled": dtype is torch.bfloat16},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


class Training:
    def __init__(self, stage, dtype=torch.float16, *, micro_batches=1, scale_power=18):
        torch.manual_seed(0)
        self.dtype, self.model = dtype, nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        weights, biases = ([getattr(self.model[layer], kind) for layer in (0, 2)] for kind in ("weight", "bias"))
        self.optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], 1e-3)
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None  # those of the test before
        self.engine = start_engine(self.model, self.optimizer, stage, dtype, micro_batches, scale_power)
        self.state = [self.engine]

    def step(self, batch):
        amounts, weight = batch
        features = amounts.log()
        prediction = self.engine(features.to(self.dtype)).float()
        spread = (prediction * weight).abs().sqrt()
        loss = (prediction - 3).square().mean() + spread.mean() / 100
        self.engine.backward(loss)
        self.engine.step()
        return loss

    def everything(self):
        engine = self.engine
        tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in self.model.parameters()]
        counts = engine.global_steps, engine.micro_steps, engine.skipped_steps, engine._get_optimizer_loss_scale()
        return str([tensor.tolist() for tensor in tensors]), counts


def batches(count, *, bad_forward=(), bad_backward=(), huge=()):
    """The gradients of a `huge` one overflow float16 with no loss scale too."""
    generator = torch.Generator().manual_seed(1)
    amounts = [(torch.rand(4, 8, generator=generator) + 1) * (-1 if n in bad_forward else 1) for n in range(count)]
    return [(amounts[n], 0.0 if n in bad_backward else 1e16 if n in huge else 1.0) for n in range(count)]
