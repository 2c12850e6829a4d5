"""A reference and a rewrite of it, each as it should be and with one bug at a time, in inference and in training."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.analyzer.diff.support import train

REWRITES = {}


def rewrite(*bugs, trains=(False, True), steps=2):
    """Registers `build(changed, bug)`, which gives a model and a call of it.

    `# bug: NAME` marks the line to name, and `# somewhere: NAME` one that can only be listed among others.
    """

    def register(build):
        for bug, training in itertools.product((None, *bugs), trains):
            REWRITES[f"{build.__name__}-{bug or 'correct'}{'-training' * training}"] = build, bug, training, steps
        return build

    return register


def step_of(build, changed, bug, training, dtype=None, optimizer=None):
    model, call = build(changed, bug if changed else None)
    if training:
        return train(
            model, lambda: (call().float() - 1).square().mean(), optimizer and optimizer(model.parameters()), dtype
        )
    return torch.autocast("cpu", dtype, enabled=bool(dtype))(torch.no_grad()(call))


def split(fused, count):
    parts = nn.ModuleList(nn.Linear(fused.in_features, fused.out_features // count) for _ in range(count))
    for part, weight, bias in zip(parts, fused.weight.chunk(count), fused.bias.chunk(count), strict=True):
        part.load_state_dict({"weight": weight, "bias": bias})
    return parts


def heads(x):
    return x.unflatten(-1, (4, -1)).transpose(1, 2)


@rewrite("scale", "mask", "merge", "weight")
def attention_written_out(changed, bug):
    fused, out, x = nn.Linear(32, 96), nn.Linear(32, 32), torch.randn(2, 6, 32)
    parts = split(fused, 3)
    if bug == "weight":
        parts[1].weight.data = parts[1].weight.data.T.contiguous()

    def reference():
        mixed = F.scaled_dot_product_attention(*map(heads, fused(x).chunk(3, -1)), is_causal=True)
        return out(mixed.transpose(1, 2).flatten(2))

    def port():
        future = torch.ones(6, 6).triu(2 if bug == "mask" else 1).bool()
        q = heads(parts[0](x))
        k = heads(parts[1](x))  # bug: weight
        v = heads(parts[2](x))
        scores = q @ k.mT
        scores = scores / (32 if bug == "scale" else 8) ** 0.5  # bug: scale
        scores = scores.masked_fill(future, -torch.inf)  # bug: mask
        mixed = scores.softmax(-1) @ v
        mixed = (mixed if bug == "merge" else mixed.transpose(1, 2)).reshape(2, 6, 32)  # bug: merge
        return out(mixed)

    return nn.ModuleList([parts if changed else fused, out]), port if changed else reference


@rewrite("unbiased")
def norms_written_out(changed, bug):
    model = nn.ModuleList([nn.Linear(16, 32), nn.RMSNorm(32, 1e-6), nn.Linear(32, 32), nn.LayerNorm(32)])
    x = torch.randn(8, 16)

    def port():
        h = model[0](x)
        h = model[2](h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * model[1].weight).float()
        centred = h - h.mean(-1, keepdim=True)
        variance = h.var(-1, keepdim=True, unbiased=bug == "unbiased")  # somewhere: unbiased
        return centred / (variance + 1e-5).sqrt() * model[3].weight + model[3].bias

    return model, port if changed else lambda: model[3](model[2](model[1](model[0](x))).float())


@rewrite("activation", "gate")
def weights_transposed_and_joined(changed, bug):
    gate, up, down, x = nn.Linear(16, 16, False), nn.Linear(16, 16, False), nn.Linear(16, 16), torch.randn(8, 16)
    matrices = torch.cat([gate.weight, up.weight]), down.weight
    ported = nn.ParameterList([*(one.detach().T.contiguous() for one in matrices), down.bias.detach()])

    def port():
        u, v = (x @ ported[0]).chunk(2, -1)
        u = F.gelu(u) if bug == "activation" else F.silu(u)  # bug: activation
        hidden = u + v if bug == "gate" else u * v  # bug: gate
        return hidden @ ported[1] + ported[2]

    return (ported, port) if changed else (nn.ModuleList([gate, up, down]), lambda: down(F.silu(gate(x)) * up(x)))


@rewrite("padding", "slope")
def convolution_as_a_product(changed, bug):
    model, x = nn.ModuleList([nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 4, 1)]), torch.randn(2, 3, 6, 6)

    def port():
        patches = F.unfold(F.pad(x, (1, 1, 1, 1), "reflect" if bug == "padding" else "constant"), 3)  # bug: padding
        h = patches.mT @ model[0].weight.flatten(1).T + model[0].bias
        h = F.leaky_relu(h, 0.1) if bug == "slope" else h.relu()  # bug: slope
        return model[1](h.mT.reshape(2, 8, 6, 6))

    return model, port if changed else lambda: model[1](model[0](x).relu())


@rewrite("recomputed", trains=(True,))
def checkpointed_block(changed, bug):
    model, x, calls = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)), torch.randn(8, 16), itertools.count()

    def block(h):
        h = model[1](h).tanh()
        h = h * (2 if bug and next(calls) % 2 else 3)  # bug: recomputed
        return model[2](h.sin())

    return model, lambda: checkpoint(block, model[0](x), use_reentrant=False) if changed else block(model[0](x))


class Decoder(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.words, self.head, self.bug = nn.Embedding(20, 32), nn.Linear(32, 20), bug
        self.qkv = nn.ModuleList(nn.Linear(32, 96) for _ in range(3))

    def forward(self, tokens, cache):
        past = cache[0][0].shape[2] if cache and self.bug != "position" else 0
        angles = torch.arange(past, past + tokens.shape[1])[:, None] * 0.5 ** torch.arange(8)  # bug: position
        x = self.words(tokens)
        for index, layer in enumerate(self.qkv):
            q, k, v = map(heads, layer(F.layer_norm(x, (32,))).chunk(3, -1))
            q, k = (one * angles.cos() + one.flip(-1) * angles.sin() for one in (q, k))
            if index in cache:
                k = torch.cat([cache[index][0], k], 2)
                v = torch.cat([cache[index][self.bug != "values" or index != 1], v], 2)  # bug: values
            cache[index] = k, v
            is_causal = q.shape[2] > 1 or self.bug == "causal"
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)  # bug: causal
            x = x + mixed.transpose(1, 2).flatten(2)
        return self.head(F.layer_norm(x, (32,)))


@rewrite("position", "values", "causal", trains=(False,), steps=3)
def cache_over_steps(changed, bug):
    model, text, cache, lengths = Decoder(bug), torch.randint(20, (2, 8)), {}, itertools.count(4)

    def call():
        seen = text[:, : next(lengths)]
        return model(seen[:, -1:] if cache else seen, cache if changed else {})

    return model, call


@rewrite("position", "causal", trains=(False,), steps=1)
def cache_within_a_step(changed, bug):
    model, text = Decoder(bug), torch.randint(20, (2, 7))

    def port():
        cache = {}
        return torch.cat([model(piece, cache) for piece in text.split([4, 1, 1, 1], 1)], 1)

    return model, port if changed else lambda: model(text, {})


@rewrite("weighting", trains=(False,))
def micro_batches_with_no_optimizer(changed, bug):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(8, 16)

    @torch.enable_grad()
    def call():
        model.zero_grad()
        for part in x.split([5, 3] if changed else 8):
            (model(part).square().sum() / (8 * len(part) if bug else 32)).backward()  # bug: weighting

    return model, call


def gru_written_out(cell, x, h, mix):
    a, b = (
        F.linear(x, cell.weight_ih, cell.bias_ih).chunk(3, -1),
        F.linear(h, cell.weight_hh, cell.bias_hh).chunk(3, -1),
    )
    reset, update = torch.sigmoid(a[0] + b[0]), torch.sigmoid(a[1] + b[1])
    return mix(torch.tanh(a[2] + reset * b[2]), h, update)


def norm_written_out(norm, h, bug):
    mean = h.mean(-1, keepdim=True)
    variance = h.var(-1, keepdim=True, unbiased=bool(bug))  # somewhere: variance
    return (h - mean) / torch.sqrt(variance + 1e-5) * norm.weight + norm.bias


def cell_and_norm(changed, bug, order, mix=lambda new, old, share: (1 - share) * new + share * old):
    """Only the fused cell and the written-out norm subtract tensors, and those two ops are unrelated."""
    model = cell, norm, linear = nn.ModuleList([nn.GRUCell(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)])
    x, state = torch.randn(2, 4, 16)
    written = [lambda h: gru_written_out(cell, h, state, mix), lambda h: norm_written_out(norm, h, bug), linear]
    layers = written if changed else [lambda h: cell(h, state), norm, linear]
    return model, lambda: layers[order[2]](layers[order[1]](layers[order[0]](x)))


@rewrite("variance")
def norm_after_a_cell(changed, bug):
    return cell_and_norm(changed, bug, (0, 1, 2))


@rewrite("variance")
def norm_after_a_cell_that_ends_in_another_op(changed, bug):
    return cell_and_norm(changed, bug, (0, 1, 2), torch.lerp)


@rewrite("variance")
def norm_before_a_cell(changed, bug):
    return cell_and_norm(changed, bug, (1, 2, 0))


@rewrite("variance")
def norm_right_before_a_cell(changed, bug):
    return cell_and_norm(changed, bug, (2, 1, 0))


@rewrite("activation")
def time_major(changed, bug):
    model, x = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)), torch.randn(3, 5, 16)

    def call():
        h = model[1](model[0](x.transpose(0, 1).contiguous() if changed else x).tanh())
        h = h.sigmoid() if bug else h.relu()  # bug: activation
        return model[2](h).transpose(0, 1).contiguous() if changed else model[2](h)

    return model, call


@rewrite(trains=(True,))
def multi_head_attention_written_out(changed, bug):
    attention, fused, x = nn.MultiheadAttention(32, 4, batch_first=True), nn.Linear(32, 96), torch.randn(2, 6, 32)
    fused.load_state_dict({"weight": attention.in_proj_weight, "bias": attention.in_proj_bias})
    parts = split(fused, 3)

    def port():
        q, k, v = (heads(part(x)) for part in parts)
        return attention.out_proj(((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))

    if changed:
        return nn.ModuleList([parts, attention.out_proj]), port
    return attention, lambda: attention(x, x, x, need_weights=False)[0]
