"""Runs whose reports have something to show."""

import contextlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import recorder

SPIKE_SAMPLE, BAD_SAMPLE = 885, 1_003  # in batches 110 and 125
OVERFLOWING = "transformer.h.1.mlp.c_fc"


def watched_with_a_spike_and_a_bad_sample(path):
    torch.manual_seed(0)
    features = torch.rand(1_024, 4) + 0.5
    features[SPIKE_SAMPLE, 2], features[BAD_SAMPLE, 2] = 1e6, -1.0
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    nn.init.constant_(model[0].weight, 1e-3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with recorder.Recorder(path, watch=True):
        for (batch,) in DataLoader(TensorDataset(features), 8):
            optimizer.zero_grad()
            predictions_for_the_square_roots_of_the_features = model(batch.sqrt().reshape(len(batch), -1).contiguous())
            (predictions_for_the_square_roots_of_the_features - 1).square().mean().backward()
            optimizer.step()


def raises_while_sampling(path):
    torch.manual_seed(0)
    model, temperature = nn.Linear(4, 8), 0.0
    with contextlib.suppress(RuntimeError), recorder.Recorder(path), torch.no_grad():
        logits = model(torch.ones(1, 4)) / temperature
        torch.multinomial(logits.softmax(-1), 1)


def reads_the_precision_of_an_absent_class(path):
    torch.manual_seed(0)
    model, hits = nn.Linear(4, 1), torch.zeros(())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recorder.Recorder(path):
        for _ in range(3):
            model(torch.ones(4)).square().backward()
            optimizer.step()
            optimizer.zero_grad()
            precision = hits / hits.sum()
            precision.item()


def gpt2_overflows_in_float16(path, *, layers=4, steps=11):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=64, n_positions=16, n_embd=32, n_layer=layers, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = GPT2LMHeadModel(config), torch.randint(64, (2, 16))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with recorder.Recorder(path) as rec:
        for step in range(steps):
            with rec.step():
                if step >= 4:
                    model.get_submodule(OVERFLOWING).weight.detach().mul_(5)
                with torch.autocast("cpu", torch.float16):
                    loss = model(tokens, labels=tokens).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()


def long_with_masks(path):
    """More ops than a report keeps: the largest value in step 0, a nan in step 7, and only nan after it."""
    weight = nn.Parameter(torch.ones(4, 4))
    optimizer = torch.optim.SGD([weight], 1e-3)
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    with recorder.Recorder(path) as rec:
        for step in range(10):
            with rec.step():
                x = weight * (1e30 if step == 0 else 1.0)
                x = x.tanh()
                for _ in range(150):
                    x = x.masked_fill(future, -torch.inf).softmax(-1)
                shifted = x + (-2.0 if step == 7 else 2.0)
                rec.name(shifted, "margin")
                optimizer.zero_grad()
                (shifted.log() * x).sum().backward()
                optimizer.step()


def reaches_the_limit_of_float16(path):
    with recorder.Recorder(path):
        ones = torch.ones(2, dtype=torch.float16)
        ones.mul(65504)


RUNS = {
    "watched": watched_with_a_spike_and_a_bad_sample,
    "raised": raises_while_sampling,
    "noticed": reads_the_precision_of_an_absent_class,
    "gpt2": gpt2_overflows_in_float16,
    "long": long_with_masks,
    "tiny": reaches_the_limit_of_float16,
    "empty": lambda path: recorder.record(lambda: None, path),
}
