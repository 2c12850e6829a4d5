"""Checks a plain port of GPT-2 against transformers', as it is and with bugs planted. Exits 1 on a wrong answer.

python -m tests.benchmarks.gpt2_port [FOLDER]     downloads openai-community/gpt2 by name; FOLDER keeps the traces
"""

import inspect
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import recorder
from analyzer.findings.diff import diff
from analyzer.reading.run import Run

MODEL = "openai-community/gpt2"
TEXT = "The run was healthy for three days, and then the loss went to NaN. It worked last week."
BUGS = "scale", "mask", "transpose", "gelu", "epsilon", "position"  # each is planted at the line that names it


class Layer(nn.Module):
    def __init__(self, config, bug):
        super().__init__()
        width, self.heads, self.bug = config.n_embd, config.n_head, bug
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(width, 1e-6 if bug == "epsilon" else config.layer_norm_epsilon)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, x):
        batch, length, width = x.shape
        q, k, v = (part(x).view(batch, length, self.heads, -1).transpose(1, 2) for part in (self.q, self.k, self.v))
        scores = q @ k.mT / (width if self.bug == "scale" else width // self.heads) ** 0.5  # bug: scale
        ahead = 2 if self.bug == "mask" else 1
        scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(ahead), -torch.inf)  # bug: mask
        mixed = scores.softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))  # bug: transpose

    def forward(self, x):
        x = x + self.attend(self.attention_norm(x))
        hidden = self.mlp_norm(x)  # bug: epsilon
        hidden = self.up(hidden)
        hidden = F.gelu(hidden, approximate="none" if self.bug == "gelu" else "tanh")  # bug: gelu
        return x + self.down(hidden)

    def load(self, theirs):
        """transformers keeps q, k and v in one matrix, and every matrix as [in, out]."""
        fused = theirs.attn.c_attn
        sources = [*zip(fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True)]
        sources += [(one.weight, one.bias) for one in (theirs.attn.c_proj, theirs.mlp.c_fc, theirs.mlp.c_proj)]
        for ours, (weight, bias) in zip((self.q, self.k, self.v, self.out, self.up, self.down), sources, strict=True):
            forgotten = self.bug == "transpose" and ours is self.out
            ours.load_state_dict({"weight": weight if forgotten else weight.T, "bias": bias})
        self.attention_norm.load_state_dict(theirs.ln_1.state_dict())
        self.mlp_norm.load_state_dict(theirs.ln_2.state_dict())


class Port(nn.Module):
    """A bug is only in the middle layer, so that harmless rewrites come before it and after it."""

    def __init__(self, reference, bug=None):
        super().__init__()
        config, theirs, self.bug = reference.config, reference.transformer, bug
        self.words = nn.Embedding.from_pretrained(theirs.wte.weight.detach().clone(), freeze=False)
        self.places = nn.Embedding.from_pretrained(theirs.wpe.weight.detach().clone(), freeze=False)
        middle = config.n_layer // 2
        self.layers = nn.ModuleList(Layer(config, bug if index == middle else None) for index in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.norm.load_state_dict(theirs.ln_f.state_dict())
        for layer, block in zip(self.layers, theirs.h, strict=True):
            layer.load(block)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1]) + (self.bug == "position")  # bug: position
        x = self.words(tokens) + self.places(positions)
        for layer in self.layers:
            x = layer(x)
        return F.linear(self.norm(x), self.words.weight)


def record(model, tokens, trace, *, trains=False):
    def infer():
        with torch.no_grad():
            return logits_of(model(tokens))

    def train():
        model.zero_grad()
        loss = F.cross_entropy(logits_of(model(tokens))[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        return loss

    recorder.record(train if trains else infer, trace, overwrite=True)
    return trace


def logits_of(output):
    return getattr(output, "logits", output)


def line_of(bug):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# bug: {bug}"))


def mistakes(reference, port, bug, layers):
    """What is wrong with the answers, in either order of the arguments."""
    for side, paths in (("b", (reference, port)), ("a", (port, reference))):
        with Run(paths[:1]) as a, Run(paths[1:]) as b:
            answer = diff(a, b)
        op = answer.first and getattr(answer.first, side)
        found = answer.verdict, op and op.location.line
        wanted = ("different", line_of(bug)) if bug else ("close", None)
        in_layer = not op or bug == "position" or op.module.startswith(f"layers.{layers // 2}")
        if found != wanted or not in_layer:
            yield f"as {side}: {found}, not {wanted}: {answer.first and answer.first.explanation} {answer.gaps}"


def check(folder):
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    references, right = {}, True
    for attention in ("eager", "sdpa"):
        model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=attention).eval()
        for trains in (False, True):
            references[attention, trains] = record(model, tokens, folder / f"{attention}-{trains}.h5", trains=trains)
    for bug, trains in ((None, False), (None, True), *((bug, False) for bug in BUGS)):
        port = record(Port(model, bug), tokens, folder / f"port-{bug}-{trains}.h5", trains=trains)
        for attention in ("eager", "sdpa"):
            wrong = list(mistakes(references[attention, trains], port, bug, model.config.n_layer))
            name = f"{bug or 'no bug'}{', with gradients' * trains}, against {attention}"
            print("WRONG" if wrong else "ok   ", name, *wrong, flush=True)
            right &= not wrong
    return right


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(Path(sys.argv[1] if len(sys.argv) > 1 else scratch)))
