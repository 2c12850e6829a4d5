"""`first-bad` on google/flan-t5-small, which overflows under float16 autocast and clamps its infs after `.half()`.

Downloads the model. python -m tests.benchmarks.real_weights_first_bad
"""

import contextlib
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import recorder
from analyzer.findings.first_bad import first_bad
from analyzer.reading.run import Run
from analyzer.render.first_bad import to_lines

NAME = "google/flan-t5-small"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
prompts = ["translate English to German: The house is wonderful.", "summarize: a cat"]
batch = tokenizer(prompts, text_target=["Das Haus ist wunderbar.", "cat"], padding=True, return_tensors="pt")


def loss():
    return model(**batch).loss


def sample():
    return model.generate(batch.input_ids[:1], do_sample=True, max_new_tokens=4)


def finding_for(compute, *, autocast):
    def step():
        with torch.autocast("cpu", dtype=torch.float16, enabled=autocast):
            return compute()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.h5"
        with contextlib.suppress(RuntimeError):  # sampling raises on nan
            print("result:", recorder.record(step, path))
        with Run([path]) as run:
            finding = first_bad(run)
    print(*(line.plain for line in to_lines(finding, "run.h5")), sep="\n")
    return finding


for run in (loss, sample):
    assert finding_for(run, autocast=True).culprit.op.module == "encoder.block.6.layer.1.DenseReluDense.wo"
model.half()
for run in (loss, sample):
    assert finding_for(run, autocast=False).verdict == "clean"
