"""Compares training steps of distilbert/distilgpt2, which it downloads by name. Exits 1 on a wrong answer.

python -m tests.benchmarks.real_weights_diff [FOLDER]     FOLDER keeps the traces
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import recorder
from analyzer.findings.diff import diff
from analyzer.reading.run import Run

MODEL = "distilbert/distilgpt2"
BLOCK = "transformer.h.3"
SENTENCES = ["The run was healthy for three days, and then the loss went to NaN.", "It worked last week."]
VARIANTS = {  # each is compared with float32 and eager attention
    "bfloat16 autocast": ({"autocast": True}, "close"),
    "SDPA attention": ({"attention": "sdpa"}, "close"),
    "SDPA under bfloat16": ({"attention": "sdpa", "autocast": True}, "close"),
    "another epsilon": ({"epsilon": 1e-6}, "different"),
    "another epsilon, SDPA, bfloat16": ({"epsilon": 1e-6, "attention": "sdpa", "autocast": True}, "different"),
}


def record(trace, batch, attention="eager", autocast=False, epsilon=None):
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=attention).eval()
    if epsilon:
        model.get_submodule(BLOCK).ln_2.eps = epsilon
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    recorder.record(step, trace, steps=2, overwrite=True)
    return trace


def check(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    base, right = record(folder / "base.h5", batch), True
    for index, (name, (options, expected)) in enumerate(VARIANTS.items()):
        with Run([base]) as a, Run([record(folder / f"{index}.h5", batch, **options)]) as b:
            answer = diff(a, b)
        first = answer.first
        op = first and (first.a or first.b)
        at_block = bool(op) and first.reason == "argument" and op.module == f"{BLOCK}.ln_2"
        passed = answer.verdict == expected and (expected == "close" or at_block)
        where = f" at {op.module}: {first.explanation}" if op else ""
        print(f"{'ok   ' if passed else 'WRONG'} {name}: {answer.verdict}{where}", flush=True)
        right &= passed
    return right


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(Path(sys.argv[1] if len(sys.argv) > 1 else scratch)))
