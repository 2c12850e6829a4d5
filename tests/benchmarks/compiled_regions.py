"""What holding a region's inputs costs, and whether compiled flan-t5-small is traced to the line that it is eagerly.

Downloads the model. python -m tests.benchmarks.compiled_regions [memory] [t5]
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import recorder
from tests.support import commands
from tests.support.traces import analyse

NAME = "google/flan-t5-small"


def peak_megabytes(step):
    """Of tensors, over what was there before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        peak = max(peak, held := held + event.nbytes())
    return peak / 1e6


def memory(path):
    config = GPT2Config(
        n_layer=4, n_embd=256, n_head=4, vocab_size=4096, n_positions=128, bos_token_id=0, eos_token_id=0
    )
    model, x = GPT2LMHeadModel(config), torch.randint(4096, (8, 128))
    loss_of = torch.compile(lambda: model(x, labels=x, use_cache=False).loss)

    def step():
        loss_of().backward()
        model.zero_grad()

    step()
    peaks = {"plain": peak_megabytes(step)}
    for label, budget in (("recorded, with no re-run of backward possible", 0), ("recorded", 64 << 20)):
        with recorder.Recorder(path, overwrite=True, tensor_budget=budget):
            peaks[label] = peak_megabytes(step)
    with torch.no_grad():
        model.transformer.ln_f.weight.mul_(3e38)
    with recorder.Recorder(path, overwrite=True):
        peaks["recorded, with a re-run"] = peak_megabytes(step)
    for label, peak in peaks.items():
        print(f"{label}: {peak:.0f} MB, {peak / peaks['plain']:.2f} of plain")
    print("re-run ops found the culprit:", analyse(path).culprit.op.is_rerun)


def t5(path):
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
    prompts = ["translate English to German: The house is wonderful.", "summarize: a cat"]
    batch = tokenizer(prompts, text_target=["Das Haus ist wunderbar.", "cat"], padding=True, return_tensors="pt")
    lines = []
    for run in (model, torch.compile(model)):
        with torch.autocast("cpu", torch.float16), recorder.Recorder(path, overwrite=True) as rec:
            rec.result(run(**batch, use_cache=False).loss)
        print(commands.run("first-bad", path).output)
        culprit = analyse(path).culprit
        lines.append((culprit.op.location.line, culprit.op.library_location.code, culprit.cause))
    assert lines[0] == lines[1], lines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or ["memory", "t5"]:
            {"memory": memory, "t5": t5}[part](Path(folder) / "run.h5")
