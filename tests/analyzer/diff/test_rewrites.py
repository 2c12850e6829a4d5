import itertools
import json

import pytest
import torch
from torch import nn

from tests.analyzer.diff import faulty_pairs, rewritten_pairs
from tests.analyzer.diff.rewritten_pairs import REWRITES, Decoder, step_of
from tests.analyzer.diff.support import bf16, compare, record_pair, run_diff

pytestmark = pytest.mark.without_pytest_frames


def record(build, folder, bug=None, training=False, steps=2, **options):
    return record_pair(lambda changed: step_of(build, changed, bug, training, **options), folder, steps)


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite_in_both_directions(name, tmp_path):
    build, bug, training, steps = REWRITES[name]
    paths = record(build, tmp_path, bug, training, steps)
    for side, answer in ((1, compare(*paths)), (0, compare(*paths[::-1]))):
        first = answer.first
        assert answer.verdict in (["different"] if bug else ["same", "close"]), (
            first.explanation if first else answer.gaps
        )
        if bug:
            named = (first.a, first.b)[side].location.code
            listed = [op.location.code for op in first.rewritten[side]]
            assert named.endswith(f"# bug: {bug}") or any(code.endswith(f"# somewhere: {bug}") for code in listed)


@pytest.mark.parametrize(
    "build", [rewritten_pairs.attention_written_out, rewritten_pairs.weights_transposed_and_joined]
)
def test_split_and_transposed_weights_under_adam(build, tmp_path):
    def steps(rate):
        return lambda changed: step_of(
            build, changed, None, True, optimizer=lambda weights: torch.optim.AdamW(weights, rate if changed else 1e-3)
        )

    assert compare(*record_pair(steps(1e-3), tmp_path, 3)).verdict == "close"
    first = compare(*record_pair(steps(1.1e-3), tmp_path, 3, overwrite=True)).first
    assert (first.step, first.phase) == (0, "optimizer")


def test_a_wrong_gradient_of_a_split_weight(tmp_path):
    def build(changed):
        fused, x = nn.Linear(8, 16), torch.randn(4, 8)
        parts = rewritten_pairs.split(fused, 2)
        parts[1].weight.register_hook(lambda gradient: gradient * 1.01)

        def step():
            u, v = (part(x) for part in parts) if changed else fused(x).chunk(2, -1)
            (u * v).sum().backward()

        return step

    first = compare(*record_pair(build, tmp_path, 1)).first
    assert first.phase == "backward" and "register_hook" in first.b.location.code


def test_the_lines_that_may_hold_the_fault_are_listed(tmp_path):
    paths = record(rewritten_pairs.norms_written_out, tmp_path, "unbiased")
    assert "in b the fault may be at any of" in run_diff(*paths).stdout
    assert len(json.loads(run_diff(*paths, "--json").stdout)["first"]["rewritten"]["b"]) > 3


def test_a_transposed_weight_is_not_put_down_to_the_seed(tmp_path):
    shown = run_diff(*record_pair(faulty_pairs.weight_loaded_transposed, tmp_path)).stdout
    assert "same numbers in another order" in shown and "extra transpose" in shown and "seed" not in shown


def prefilled(bug, pick):
    """The cache is filled before the recording, so its earlier parts are not in the trace."""

    def build(changed):
        model, text, cache = Decoder(bug if changed else None).requires_grad_(False), torch.randint(20, (2, 6)), {}
        model(text[:, :5], cache)
        return lambda: pick(model(text[:, 5:], cache) if changed else model(text, {}))

    return build


def test_what_cannot_be_compared_blames_nothing(tmp_path):
    assert compare(*record_pair(prefilled(None, lambda logits: logits[:, -1]), tmp_path, 1)).verdict in (
        "same",
        "close",
    )
    paths = record_pair(prefilled("position", lambda logits: logits[:, -1]), tmp_path, 1, overwrite=True)
    first = compare(*paths).first
    assert (first.a, first.b) == (None, None) and "cannot be compared" in run_diff(*paths).stdout


@pytest.mark.parametrize("pick", [lambda logits: logits, lambda logits: None], ids=["other shapes", "no result"])
def test_nothing_to_compare_is_not_close(pick, tmp_path):
    answer = compare(*record_pair(prefilled("position", pick), tmp_path, 1))
    assert answer.verdict == "inconclusive" and "cannot be compared" in answer.gaps[0]


def test_pieces_of_a_result_in_bfloat16_are_not_close(tmp_path):
    paths = record(rewritten_pairs.cache_over_steps, tmp_path, "position", steps=3, dtype=torch.bfloat16)
    assert compare(*paths).verdict in ("inconclusive", "different")


def test_the_tolerance_does_not_grow_without_bound_through_a_long_rewrite(tmp_path):
    def build(changed):
        x = torch.randn(8, 16)

        def step():
            h = x
            for layer in range(40):
                rows = [
                    (row * 4).softmax(-1) + row * (1.01 if changed and layer == 3 else 1)
                    for row in h.chunk(1 + changed)
                ]
                h = torch.cat(rows) if changed else rows[0]
            return h

        return step

    assert compare(*record_pair(build, tmp_path, 1)).verdict == "different"


def test_a_cancellation_that_loses_the_digits(tmp_path):
    def build(changed):
        x = torch.randn(16, 64) + 30

        def step():
            h = x.to(bf16(changed) or torch.float32)
            squares, mean = h.square().mean(-1), h.mean(-1)
            variance = squares - mean.square()
            return variance * 2

        return step

    paths = record_pair(build, tmp_path, 1)
    first = compare(*paths).first
    assert (first.reason, first.b.name) == ("precision", "aten.sub.Tensor")
    assert "wider dtype" in run_diff(*paths).stdout and compare(*paths, rtol=2).verdict == "close"


def test_runs_that_drift_far_apart_are_not_close(tmp_path):
    def build(changed):
        state = [torch.rand(64, dtype=torch.float64).float().to(torch.float64 if changed else torch.float32)]

        def step():
            state[0] = 3.9 * state[0] * (1 - state[0])
            return state[0]

        return step

    first = compare(*record_pair(build, tmp_path, 60)).first
    assert first.reason == "precision" and "rounding alone" in first.explanation


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_port_of_gpt2(attention, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.benchmarks import gpt2_port

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=32, n_layer=3, n_head=4, initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    tokens = torch.randint(50, (2, 7))
    for bug, trains in ((None, True), (None, False), *itertools.product(gpt2_port.BUGS, [False])):
        reference = gpt2_port.record(model, tokens, tmp_path / "reference.h5", trains=trains)
        port = gpt2_port.record(gpt2_port.Port(model, bug), tokens, tmp_path / "port.h5", trains=trains)
        assert list(gpt2_port.mistakes(reference, port, bug, config.n_layer)) == [], bug
