"""Pairs of runs that really differ."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from tests.analyzer.diff.harmless_pairs import attention_step, by_hand, transformer
from tests.analyzer.diff.support import around, bf16, pair, train


def different(reason, phase="forward", **more):
    return pair("different", reason, phase, **more)


@different("argument", "optimizer")
def learning_rate(changed):
    return around(F.gelu, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.05 + 1e-9 * changed))


@different("argument", "optimizer")
def learning_rate_in_bfloat16(changed):
    return around(F.gelu, bf16(changed), optimizer=lambda weights: torch.optim.SGD(weights, lr=0.05 + 1e-3 * changed))


@different("argument", "optimizer")
def adam_epsilon_with_foreach(changed):
    eps = 1e-7 if changed else 1e-8
    return around(F.gelu, optimizer=lambda weights: torch.optim.Adam(weights, eps=eps, foreach=True))


@different("argument", "optimizer", step=1)
def momentum(changed):
    return around(F.gelu, optimizer=lambda weights: torch.optim.SGD(weights, 0.05, 0.8 if changed else 0.9))


@different("structure", "optimizer")
def weight_decay_added(changed):
    return around(F.gelu, optimizer=lambda weights: torch.optim.SGD(weights, 0.05, weight_decay=1e-4 * changed))


@different("structure", "optimizer")
def adam_for_adamw(changed):
    kind = torch.optim.Adam if changed else torch.optim.AdamW
    return around(F.gelu, optimizer=lambda weights: kind(weights, weight_decay=0.01))


@different("structure", "optimizer")
def adam_for_sgd(changed):
    return around(F.gelu, optimizer=lambda weights: (torch.optim.Adam if changed else torch.optim.SGD)(weights, 0.01))


@different("argument", "optimizer", step=2, steps=4)
def schedule(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2 + changed)
    step = train(model, lambda: model(x).square().mean(), optimizer)
    return lambda: (step(), scheduler.step())[0]


@different("structure", "optimizer")
def clipping_added(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)

    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # culprit

    return train(model, lambda: model(x).square().mean(), before_update=clip if changed else None)


@different("argument", "optimizer")
def clipping_threshold(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)

    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.2 if changed else 0.1)  # culprit

    return train(model, lambda: model(x).square().mean(), before_update=clip)


@different("structure", "backward", step=1)
def forgot_zero_grad(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step():
        if not changed:
            optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


@different("structure", "optimizer", step=1)
def last_update_skipped(changed):
    model, x, count = nn.Linear(16, 4), torch.randn(8, 16), itertools.count()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if not (changed and next(count)):
            optimizer.step()  # culprit

    return step


@different("structure", "backward")
def stray_detach(changed):
    return around(lambda h: h.tanh().detach() if changed else h.tanh())


@different("structure", "backward")
def one_branch_detached(changed):
    def middle(h):
        return h * (h.sigmoid().detach() if changed else h.sigmoid())  # culprit

    return around(middle)


@different("structure", "backward")
def layer_frozen(changed):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(16, 16)
    model[1].weight.requires_grad_(not changed)
    return train(model, lambda: model(x).square().mean())


@different("structure", "backward")
def gradient_hook(changed):
    def middle(h):
        if changed:
            h.register_hook(lambda gradient: gradient * 0.99)  # culprit
        return h.tanh()

    return around(middle)


@different("structure")
def other_activation(changed):
    def middle(h):
        return F.silu(h) if changed else F.gelu(h)  # culprit

    return around(middle)


@different("structure")
def other_activation_in_bfloat16(changed):
    def middle(h):
        return F.silu(h) if changed else F.gelu(h)  # culprit

    return around(middle, bf16(changed))


@different("structure")
def harmless_rewrite_then_other_activation(changed):
    def middle(h):
        h = h / 2 if changed else h * 0.5
        return h.relu() if changed else h.tanh()  # culprit

    return around(middle)


@different("argument")
def harmless_rewrite_then_other_slope(changed):
    def middle(h):
        h = h * 3 * 7 if changed else h * 7 * 3
        return F.leaky_relu(h, 0.02 if changed else 0.01)  # culprit

    return around(middle)


@different("argument")
def approximate_gelu_in_bfloat16(changed):
    def middle(h):
        return F.gelu(h, approximate="tanh" if changed else "none")  # culprit

    return around(middle, bf16(changed))


@different("argument")
def softmax_axis(changed):
    def middle(h):
        return h.softmax(0 if changed else 1)  # culprit

    return around(middle)


@different("argument")
def sum_axis(changed):
    def middle(h):
        return h + h.sum(0 if changed else 1)  # culprit

    return around(middle, rows=32)


@different("argument")
def biased_variance(changed):
    def middle(h):
        return h / h.std(-1, unbiased=changed, keepdim=True)  # culprit

    return around(middle)


@different("argument")
def scale_that_a_norm_undoes(changed):
    def middle(h):
        h = h * (4.0 if changed else 2.0)  # culprit
        return F.layer_norm(h, (32,), eps=0.0)

    return around(middle)


@different("argument")
def dropout_rate(changed):
    def middle(h):
        return F.dropout(h, 0.2 if changed else 0.1)  # culprit

    return around(middle)


@different("structure")
def dropout_left_on(changed):
    def middle(h):
        return F.dropout(h.tanh(), 0.1, training=changed)  # culprit

    return around(middle)


@different("rng")
def extra_draw(changed):
    def middle(h):
        if changed:
            torch.rand(3)
        return F.dropout(h, 0.1)  # culprit

    return around(middle)


@different("rng", step=1)
def unseeded_noise_in_bfloat16(changed):
    count, generator = itertools.count(), torch.Generator()

    def middle(h):
        generator.manual_seed(next(count) * changed)
        return h + 1e-4 * torch.randn(32, generator=generator)  # culprit

    return around(middle, bf16(changed))


@different("structure")
def small_constant_added(changed):
    def middle(h):
        h = h.tanh()
        return h + 1e-5 if changed else h  # culprit

    return around(middle)


@different("structure")
def small_gain_added_in_bfloat16(changed):
    def middle(h):
        h = h.tanh()
        return h * 1.03 if changed else h  # culprit

    return around(middle, bf16(changed))


@different("structure")
def residual_dropped(changed):
    def middle(h):
        return h.tanh() if changed else h.tanh() + h  # culprit

    return around(middle)


@different("structure")
def residual_from_the_wrong_place(changed):
    def middle(h):
        normed = F.layer_norm(h, (32,))
        return normed.tanh() + (normed if changed else h)  # culprit

    return around(middle)


@different("structure")
def subtraction_reversed(changed):
    def middle(h):
        u, v = h.sin(), h.cos()
        return v - u if changed else u - v  # culprit

    return around(middle)


@different("structure")
def ops_in_another_order(changed):
    def middle(h):
        return F.layer_norm(h.relu(), (32,)) if changed else F.layer_norm(h, (32,)).relu()  # culprit

    return around(middle)


@different("structure")
def square_matrix_transposed(changed):
    def middle(h):
        return h.t() if changed else h  # culprit

    return around(middle)


@different("structure")
def square_weight_transposed_in_bfloat16(changed):
    weight = torch.randn(32, 32)

    def middle(h):
        return h @ (weight.t() if changed else weight)  # culprit

    return around(middle, bf16(changed))


@different("structure")
def reshape_for_transpose(changed):
    def middle(h):
        heads = h.view(4, 8, 32)
        return (heads.reshape(8, 4, 32) if changed else heads.transpose(0, 1)).reshape(32, 32)  # culprit

    return around(middle)


@different("argument")
def slice_shifted(changed):
    def middle(h):
        wide = torch.cat([h, h.tanh()], 1)
        return wide[:, changed : 32 + changed]  # culprit

    return around(middle)


@different("structure")
def halves_swapped_in_bfloat16(changed):
    def middle(h):
        value, gate = h.chunk(2, -1)[:: -1 if changed else 1]  # culprit
        return (value * gate.sigmoid()).repeat(1, 2)  # culprit

    return around(middle, bf16(changed))


@different("structure")
def two_rows_of_512_swapped_in_bfloat16(changed):
    order = torch.arange(512)
    order[[100, 301]] = order[[301, 100]]

    def middle(h):
        return h.tanh()[order] if changed else h.tanh()  # culprit

    return around(middle, bf16(changed), rows=512)


@different("structure")
def rows_reversed_under_a_loss_that_ignores_order(changed):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4)), torch.randn(64, 16)

    def loss_of():
        h = model[0](x)
        return model[1](h.flip(0) if changed else h).square().mean()  # culprit

    return train(model, loss_of)


@different("structure")
def sum_for_mean(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)

    def loss_of():
        return model(x).square().sum() if changed else model(x).square().mean()  # culprit

    return train(model, loss_of)


@different("structure")
def label_smoothing(changed):
    model, x, y = nn.Linear(16, 5), torch.randn(8, 16), torch.randint(5, (8,))

    def loss_of():
        return F.cross_entropy(model(x), y, label_smoothing=0.1 * changed)  # culprit

    return train(model, loss_of)


@different("structure")
def small_penalty_in_bfloat16(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)

    def loss_of():
        loss = model(x).float().square().mean()
        return loss + 1e-4 * model.weight.square().sum() if changed else loss  # culprit

    return train(model, loss_of, dtype=bf16(changed))


@different("structure")
def fused_attention_without_its_mask(changed):
    return attention_step(F.scaled_dot_product_attention if changed else by_hand)


@different("structure")
def fused_attention_with_another_scale_in_bfloat16(changed):
    def fused(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)  # culprit

    return attention_step(fused if changed else by_hand, bf16(changed))


@different("argument")
def causal_flag(changed):
    return attention_step(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=changed))


@different("argument")
def mask_off_by_one(changed):
    def attend(q, k, v):
        mask = torch.ones(16, 16, dtype=torch.bool).triu(1 + changed)  # culprit
        return (q @ k.mT).masked_fill(mask, -torch.inf).softmax(-1) @ v

    return attention_step(attend)


@different("argument")
def deep_epsilon_in_bfloat16(changed):
    model, tokens = transformer(), torch.randint(50, (4, 12))
    model[1].layers[1].norm2.eps = 1e-6 if changed else 1e-5
    return train(model, lambda: model(tokens).float().square().mean(), dtype=bf16(changed))


@different("input", "input")
def one_bit_of_a_weight_under_autocast(changed):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    if changed:
        model.weight.data[3, 5] = model.weight.data[3, 5].nextafter(torch.tensor(9.0))

    def loss_of():
        return model(x).float().square().mean()  # culprit

    return train(model, loss_of, dtype=bf16(changed))


@different("input", "input")
def one_weight_inside_a_rewrite(changed):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    model.weight.data[3, 5] += 1e-6 * changed

    def loss_of():
        return (x @ model.weight.t() + model.bias if changed else model(x)).square().mean()  # culprit

    return train(model, loss_of)


@different("input", "input")
def weight_loaded_transposed(changed):
    model, x = nn.Linear(16, 16), torch.randn(8, 16)
    if changed:
        model.weight.data = model.weight.data.t().contiguous()
    return train(model, lambda: model(x).square().mean())


@different("input", "input")
def other_initialisation(changed):
    torch.manual_seed(int(changed))
    return around(F.gelu)


@different("input", "input")
def other_batch_size(changed):
    return around(F.gelu, rows=16 if changed else 8)


@different("input", "input")
def one_label(changed):
    model, x, y = nn.Linear(16, 5), torch.randn(64, 16), torch.randint(4, (64,))
    y[7] += changed

    def loss_of():
        logits = model(x)
        return F.cross_entropy(logits, y)  # culprit

    return train(model, loss_of, dtype=bf16(changed))


@different("input", "input", step=1)
def batch_refilled_through_numpy(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    array = x.numpy()
    step = train(model, lambda: model(x).square().mean())

    def step_then_write():
        loss = step()
        array[0, 0] += changed
        return loss

    return step_then_write


@different("input", "input")
def other_running_statistics(changed):
    norm = nn.BatchNorm1d(32)
    norm.running_var += 1e-3 * changed
    return around(norm)


@different("argument")
def batch_norm_momentum(changed):
    return around(nn.BatchNorm1d(32, momentum=0.01 if changed else 0.1))


@different("structure")
def other_state_carried_over(changed):
    model, x, state = nn.Linear(16, 16), torch.randn(8, 16), [torch.zeros(8, 16)]

    def loss_of():
        h = model(x + state[0]).tanh()
        state[0] = (x * h if changed else h).detach()  # culprit
        return h.square().mean()

    return train(model, loss_of)


@different("kernel")
def overflow_in_float16(changed):
    def middle(h):
        return (h * 1e5).tanh()  # culprit

    return around(middle, torch.float16 if changed else None)


@different("kernel")
def cast_that_overflows(changed):
    def middle(h):
        h = h * 1e5
        h = h.half().float() if changed else h  # culprit
        return h * 1e-5

    return around(middle)


@different("kernel")
def underflow_in_float16(changed):
    def middle(h):
        small = h * 1e-5
        return (small * small).float() * 1e10  # culprit

    return around(middle, torch.float16 if changed else None)


BIAS = [0.0]


@torch.library.custom_op("diff_tests::flaky", mutates_args=())
def flaky(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + BIAS[0])


@different("kernel")
def custom_kernel(changed):
    BIAS[0] = 1e-4 * changed
    x = torch.randn(64)

    def step():
        h = flaky(x.sin())  # culprit
        return h.sum()

    return step


@different("structure")
def last_op_of_a_step_that_returns_nothing(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)

    def step():
        model(x).sigmoid() if changed else model(x).tanh()  # culprit

    return step


@different("structure", "forward", steps=1)
def weights_clamped_after_the_last_update(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    update = train(model, lambda: model(x).square().mean())

    def step():
        update()
        if changed:
            model.weight.data.clamp_(-0.1, 0.1)  # culprit

    return step


@different("structure")
def dropout_and_activation_swapped(changed):
    def middle(h):
        return F.dropout(h, 0.01).tanh() if changed else F.dropout(h.tanh(), 0.01)  # culprit

    return around(middle)


@different("structure")
def layers_called_in_another_order(changed):
    model, x = nn.ModuleList([nn.Linear(16, 16) for _ in range(2)]), torch.randn(8, 16)

    def loss_of():
        return model[1 - changed](model[changed](x)).square().mean()  # culprit

    return train(model, loss_of)


@different("structure")
def bias_dropped(changed):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)

    def loss_of():
        return F.linear(x, model.weight, None if changed else model.bias).square().mean()  # culprit

    return train(model, loss_of)


@different("structure")
def block_applied_twice(changed):
    def middle(h):
        for _ in range(2 + changed):
            h = (h * 1.5).tanh()  # culprit
        return h

    return around(middle)


@different("structure")
def target_broadcast(changed):
    model, x, y = nn.Linear(16, 1), torch.randn(8, 16), torch.randn(8)

    def loss_of():
        out = model(x)
        return ((out if changed else out.squeeze(1)) - y).square().mean()  # culprit

    return train(model, loss_of)


@different("structure")
def cast_to_integers(changed):
    def middle(h):
        return h * (h.long() if changed else h.detach())  # culprit

    return around(middle)


@different("structure")
def epsilon_outside_the_root(changed):
    def middle(h):
        power = h.square().mean(-1, keepdim=True)
        return h / (power.sqrt() + 1e-3 if changed else (power + 1e-3).sqrt())  # culprit

    return around(middle)


@different("argument")
def clamp_that_never_bites(changed):
    def middle(h):
        return h.clamp(max=200 if changed else 100)  # culprit

    return around(middle)


@different("argument")
def padding(changed):
    def middle(h):
        return F.pad(h[:, 1:], (1, 0) if changed else (0, 1))  # culprit

    return around(middle)


@different("argument")
def ignored_label(changed):
    model, x, y = nn.Linear(16, 5), torch.randn(32, 16), torch.randint(5, (32,))

    def loss_of():
        return F.cross_entropy(model(x), y, ignore_index=0 if changed else -100)  # culprit

    return train(model, loss_of)


@different("argument")
def other_axes_transposed(changed):
    def middle(h):
        cube = h.view(2, 8, 8, 8)
        return cube.transpose(1, 2 if changed else 3).reshape(32, 32)  # culprit

    return around(middle)


@different("input", "input")
def small_constant_tensor_in_bfloat16(changed):
    def middle(h):
        return h * torch.tensor(1.0001 if changed else 1.0)  # culprit

    return around(middle, bf16(changed))


@different("input", "input", step=2, steps=3)
def late_batch_in_bfloat16(changed):
    model, data = nn.Linear(16, 4), torch.randn(3, 8, 16)
    data[2, 0, 0] += 1e-3 * changed
    batches = iter(data)
    return train(model, lambda: model(next(batches)).float().square().mean(), dtype=bf16(changed))


@different("input", "input", step=1)
def late_slice_of_a_data_set(changed):
    model, data, count = nn.Linear(16, 4), torch.randn(2, 8, 16), itertools.count()
    data[1, 0, 0] += 1e-6 * changed
    return train(model, lambda: model(data[next(count)]).square().mean())


@different("structure", step=6, steps=7)
def late_gain_after_steps_of_bfloat16(changed):
    count = itertools.count()

    def middle(h):
        return h.relu() * 1.05 if next(count) == 6 and changed else h.relu()  # culprit

    return around(middle, bf16(changed), optimizer=torch.optim.Adam)


@different("structure", "backward")
def straight_through_estimator(changed):
    def middle(h):
        return h + (h.tanh() - h).detach() if changed else h.tanh()  # culprit

    return around(middle)


@different("argument")
def other_reshape(changed):
    def middle(h):
        groups = h.view(-1, 4 if changed else 8)  # culprit
        return groups.softmax(-1).view(32, 32)

    return around(middle)


@different("structure", "backward")
def detach_on_its_own_line(changed):
    def middle(h):
        h = h.tanh()
        if changed:
            h = h.detach()  # culprit
        return h

    return around(middle)
