"""Pairs of runs that differ by rounding at most."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.analyzer.diff.support import around, bf16, pair, train

AGREE = ("same", "close")


def convnet():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 50))


def attention_step(attend, dtype=None):
    model = nn.ModuleList([nn.Linear(32, 96), nn.Linear(32, 32)])
    x, y = torch.randn(2, 16, 32), torch.randn(2, 16, 32)

    def loss_of():
        q, k, v = (part.view(2, 16, 4, 8).transpose(1, 2) for part in model[0](x).chunk(3, -1))
        return F.mse_loss(model[1](attend(q, k, v).transpose(1, 2).reshape(2, 16, 32)).float(), y)

    return train(model, loss_of, dtype=dtype)


def by_hand(q, k, v):
    scores = q @ k.transpose(-1, -2) / math.sqrt(8)
    return scores.masked_fill(torch.ones(16, 16).tril() == 0, torch.finfo(scores.dtype).min).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pair("close")
def fused_attention(changed):
    return attention_step(fused if changed else by_hand)


@pair("close")
def fused_attention_in_bfloat16(changed):
    return attention_step(fused if changed else by_hand, bf16(changed))


@pair("close")
def mask_follows_the_dtype(changed):
    return attention_step(by_hand, torch.float16 if changed else None)


@pair("close")
def queries_scaled_before_the_product(changed):
    def attend(q, k, v):
        scores = (q * 8**-0.5) @ k.mT if changed else (q @ k.mT) * 8**-0.5
        return scores.softmax(-1) @ v

    return attention_step(attend)


@pair("close", steps=8)
def transformer_in_bfloat16_with_adam(changed):
    model, tokens = transformer(), torch.randint(50, (4, 12))
    optimizer = torch.optim.AdamW(model.parameters())

    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    return train(
        model, lambda: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()), optimizer, bf16(changed), clip
    )


@pair("close", steps=5)
def convnet_in_bfloat16(changed):
    model, x, y = convnet(), torch.randn(8, 3, 12, 12), torch.randint(5, (8,))
    return train(model, lambda: F.cross_entropy(model(x), y), dtype=bf16(changed))


@pair(AGREE, steps=4)
def convnet_channels_last(changed):
    model, x, y = convnet(), torch.randn(8, 3, 12, 12), torch.randint(5, (8,))
    if changed:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    return train(model, lambda: F.cross_entropy(model(x), y), torch.optim.Adam(model.parameters()))


@pair("close", steps=30)
def many_steps_of_relu_in_bfloat16(changed):
    return around(torch.relu, bf16(changed), optimizer=torch.optim.Adam)


@pair("close")
def float16_autocast(changed):
    return around(F.gelu, torch.float16 if changed else None)


def converted(dtype):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4)).to(dtype)
    x = torch.randn(8, 16).to(dtype)
    return train(model, lambda: model(x).square().mean())


@pair("close")
def whole_model_in_float64(changed):
    return converted(torch.float64 if changed else torch.float32)


@pair("close", steps=4)
def whole_model_in_bfloat16(changed):
    return converted(torch.bfloat16 if changed else torch.float32)


@pair("close", steps=3)
def loss_scaling(changed, scale=1024):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=changed)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=changed):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


@pair(AGREE, steps=3)
def foreach_adam(changed):
    return around(F.gelu, optimizer=lambda parameters: torch.optim.AdamW(parameters, foreach=changed))


@pair(AGREE, steps=3)
def fused_adam(changed):
    return around(F.gelu, optimizer=lambda parameters: torch.optim.AdamW(parameters, fused=changed))


@pair("same")
def checkpointing(changed):
    def block(hidden):
        return F.dropout(hidden.tanh() * hidden, 0.3).sin()

    return around(lambda hidden: checkpoint(block, hidden, use_reentrant=False) if changed else block(hidden))


@pair("same")
def reentrant_checkpointing(changed):
    def block(hidden):
        return hidden.tanh().sin()

    return around(lambda hidden: checkpoint(block, hidden, use_reentrant=True) if changed else block(hidden))


@pair(AGREE)
def gelu_written_out(changed):
    return around(lambda h: 0.5 * h * (1 + torch.erf(h / math.sqrt(2))) if changed else F.gelu(h))


@pair(AGREE)
def silu_written_out_in_bfloat16(changed):
    return around(lambda h: h * h.sigmoid() if changed else F.silu(h), bf16(changed))


@pair(AGREE)
def layer_norm_written_out(changed):
    def norm(h):
        return (h - h.mean(-1, keepdim=True)) / (h.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt()

    return around(norm if changed else lambda h: F.layer_norm(h, (32,)))


@pair(AGREE)
def softmax_written_out(changed):
    def softmax(h):
        weights = (h - h.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    return around(softmax if changed else lambda h: h.softmax(-1))


@pair(AGREE)
def maximum_subtracted_before_softmax(changed):
    return around(lambda h: (h - h.amax(-1, keepdim=True).detach() if changed else h).softmax(-1))


@pair(AGREE)
def division_for_multiplication(changed):
    return around(lambda h: h / 3 if changed else h * (1 / 3))


@pair(AGREE)
def constants_in_another_order(changed):
    return around(lambda h: h * 3 * 7 if changed else h * 7 * 3)


@pair(AGREE)
def constants_folded(changed):
    return around(lambda h: h * 21 if changed else h * 7 * 3)


@pair(AGREE)
def products_in_another_order(changed):
    u, v = torch.randn(32), torch.randn(32)
    return around(lambda h: h * v * u if changed else h * u * v)


@pair(AGREE)
def operands_swapped(changed):
    return around(lambda h: h.cos() * h.sin() if changed else h.sin() * h.cos())


@pair(AGREE)
def same_helper_called_in_another_order(changed):
    def squash(h):
        return (h * 2).tanh()

    def middle(h):
        parts = [h + 1, h.cos()]
        done = {index: squash(parts[index]) for index in ((1, 0) if changed else (0, 1))}
        return done[0] - done[1]

    return around(middle)


@pair(AGREE)
def ops_that_change_nothing(changed):
    return around(lambda h: (h * 1.0 + 0).t().contiguous().t().double().float().tanh() if changed else h.tanh())


@pair("same")
def split_and_joined_again(changed):
    return around(lambda h: torch.cat(h.chunk(4, 1), 1).tanh() if changed else h.tanh())


@pair(AGREE)
def computed_in_chunks(changed):
    return around(lambda h: torch.cat([part.tanh() for part in h.chunk(2)]) if changed else h.tanh())


@pair(AGREE)
def in_place_activation(changed):
    return around(lambda h: F.relu(h, inplace=changed))


@pair("same")
def logging_added(changed):
    def middle(h):
        if changed:
            h.detach().square().mean().item(), h.isnan().any().item(), h.tanh().max()
        return h.tanh()

    return around(middle)


@pair("same")
def axis_counted_from_the_end(changed):
    return around(lambda h: h.softmax(-1 if changed else 1) * h.sum(-1 if changed else 1, keepdim=True))


@pair("same")
def integer_for_float(changed):
    return around(lambda h: h * (2 if changed else 2.0))


@pair("close")
def number_taken_out_with_item(changed):
    return around(lambda h: h / h.abs().max().item(), bf16(changed))


@pair(AGREE)
def linear_written_out(changed):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(16, 16)

    def apply(layer, h):
        return torch.einsum("bi,oi->bo", h, layer.weight) + layer.bias if changed else layer(h)

    return train(model, lambda: apply(model[1], apply(model[0], x).tanh()).square().mean())


@pair(AGREE)
def loss_written_out(changed):
    model, x, y = nn.Linear(16, 5), torch.randn(8, 16), torch.randint(5, (8,))

    def loss_of():
        logits = model(x)
        return (logits.logsumexp(-1) - logits[range(8), y]).mean() if changed else F.cross_entropy(logits, y)

    return train(model, loss_of)


@pair(AGREE)
def mean_as_a_sum(changed):
    model, x = nn.Linear(16, 5), torch.randn(8, 16)
    return train(model, lambda: (model(x) ** 2).t().sum() / 40 if changed else model(x).square().mean())


@pair("same")
def modules_renamed(changed):
    layers = [nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 16)]
    model = nn.Sequential(OrderedDict(zip("wxyz", layers, strict=True))) if changed else nn.Sequential(*layers)
    x = torch.randn(8, 16)
    return train(model, lambda: model(x).square().mean())


@pair("same")
def layers_renumbered(changed):
    model = nn.Sequential(*[nn.Identity()] * changed, *(nn.Linear(16, 16) for _ in range(3)))
    x = torch.randn(8, 16)
    return train(model, lambda: model(x).square().mean())


@pair("same", steps=3)
def gradients_zeroed_in_place(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step():
        optimizer.zero_grad(set_to_none=not changed)
        model(x).square().mean().backward()
        optimizer.step()

    return step


@pair("same")
def clipping_that_never_bites(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    clip = (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e6)) if changed else None
    return train(model, lambda: model(x).square().mean(), before_update=clip)


@pair(AGREE)
def micro_batches(changed):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step():
        optimizer.zero_grad()
        for part in x.chunk(1 + changed):
            (model(part).square().sum() / 32).backward()
        optimizer.step()

    return step


@pair("same")
def lstm_twice(changed):
    model, x = nn.LSTM(8, 16, 2), torch.randn(5, 3, 8)
    return train(model, lambda: model(x)[0].square().mean())


@pair("same")
def other_seed_that_nothing_uses(changed):
    step = attention_step(fused)
    torch.manual_seed(int(changed))
    return step


@pair("close")
def routing_in_bfloat16(changed):
    def route(h):
        top = h.topk(4, -1)
        return torch.zeros_like(h).scatter(-1, top.indices, top.values.softmax(-1).to(h.dtype)) * (h > 0)

    return around(route, bf16(changed), rows=256)


@pair("close")
def dropout_in_bfloat16(changed):
    return around(lambda h: F.dropout(h, 0.3), bf16(changed))


@pair("close")
def buffer_filled_row_by_row_in_bfloat16(changed):
    def middle(h):
        out = torch.empty_like(h)
        for row in range(4):
            out[row] = h[row].tanh() if row < 3 else 1.0
        return out

    return around(middle, bf16(changed), rows=4)


@pair("same")
def both_reach_nan(changed):
    return around(lambda h: (h.clone() if changed else h).log())


@pair(AGREE)
def relu_and_pooling_swapped(changed):
    def middle(h):
        return (F.max_pool1d(h, 2).relu() if changed else F.max_pool1d(h.relu(), 2)).repeat(1, 2)

    return around(middle)


@pair(AGREE)
def relu_and_scale_swapped(changed):
    return around(lambda h: (h * 3).relu() if changed else h.relu() * 3)


@pair(AGREE)
def projections_joined(changed):
    model, x = nn.ModuleList([nn.Linear(16, 16) for _ in range(2)]), torch.randn(16, 16)

    def loss_of():
        if changed:
            weight, bias = torch.cat([one.weight for one in model]), torch.cat([one.bias for one in model])
            u, v = F.linear(x, weight, bias).chunk(2, -1)
        else:
            u, v = model[0](x), model[1](x)
        return (u * v.sigmoid()).square().mean()

    return train(model, loss_of)


@pair(AGREE)
def sum_in_a_loop(changed):
    return around(lambda h: h - (sum(h.unbind(0)) if changed else h.sum(0)) / 32)


@pair(AGREE)
def terms_in_another_order(changed):
    def middle(h):
        u, v, w = h.sin(), h.cos(), h.tanh()
        return u + (v + w) if changed else (u + v) + w

    return around(middle)


@pair(AGREE)
def custom_function_for_the_same_formula(changed):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3 * ctx.saved_tensors[0].square()

    return around(Cube.apply if changed else lambda h: h**3)


@pair(AGREE, steps=3)
def update_written_out(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step():
        model.zero_grad()
        model(x).square().mean().backward()
        if changed:
            for parameter in model.parameters():
                parameter.data -= 0.05 * parameter.grad
        else:
            optimizer.step()

    return step


@pair("same")
def constant_made_in_the_step(changed):
    ramp = torch.arange(32.0) / 32
    return around(lambda h: h * (torch.arange(32.0) / 32 if changed else ramp))


@pair(AGREE)
def mask_added_or_filled(changed):
    mask = torch.rand(32) < 0.3

    def middle(h):
        return (
            h + torch.zeros(32).masked_fill(mask, -torch.inf) if changed else h.masked_fill(mask, -torch.inf)
        ).softmax(-1)

    return around(middle)


@pair(AGREE)
def where_for_masked_fill(changed):
    return around(lambda h: torch.where(h > 0, h, 0.0) if changed else h.masked_fill(h <= 0, 0.0))


@pair(AGREE)
def rms_norm_written_out_in_bfloat16(changed):
    def norm(h):
        return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)

    return around(norm if changed else lambda h: F.rms_norm(h, (32,), eps=1e-6), bf16(changed))


@pair(AGREE)
def inference_mode(changed):
    model, x = transformer(), torch.randint(50, (4, 12))

    def step():
        with torch.inference_mode() if changed else torch.no_grad():
            return model(x)

    return step


@pair(AGREE)
def sparse_gradients(changed):
    model, tokens = nn.Embedding(50, 8, sparse=changed), torch.randint(50, (20,))
    return train(model, lambda: model(tokens).square().mean())


@pair("close", steps=3)
def lstm_in_float64(changed):
    dtype = torch.float64 if changed else torch.float32
    model, x = nn.LSTM(8, 16).to(dtype), torch.randn(5, 3, 8).to(dtype)
    return train(model, lambda: model(x)[0].square().mean())


@pair("same")
def input_gradient_asked_for(changed):
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8, requires_grad=changed)
    return train(model, lambda: model(x).square().mean())
