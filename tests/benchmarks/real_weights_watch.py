"""Fine-tunes distilgpt2 by an unmodified Trainer script with one poisoned sample, plainly and under `--watch`.

python -m tests.benchmarks.real_weights_watch
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BAD_STEP = 210
SCRIPT = f"""
import pydoc_data.topics, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

text = " ".join(pydoc_data.topics.topics.values())
tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text)["input_ids"]
rows = [{{"input_ids": tokens[at : at + 16], "reward": 1.0 + at % 7}} for at in range(0, 16 * 2 * {BAD_STEP + 4}, 16)]
rows[int(sys.argv[1])]["reward"] = -2.0


class Weighted(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        ids = inputs["input_ids"]
        logits = model(ids).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none")
        weights = inputs["reward"].float().sqrt()
        loss = (losses.mean(1) * weights).mean()
        print("loss", loss.item().hex())
        return loss


transformers.set_seed(0)
arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True, save_strategy="no", report_to=[],
    disable_tqdm=True, remove_unused_columns=False, dataloader_num_workers=1,
)
trainer = Weighted(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), arguments, train_dataset=rows)
if sys.argv[2:]:
    print(list(trainer.get_train_dataloader().batch_sampler)[{BAD_STEP}][1])
else:
    trainer.train()
"""


def run(folder, *arguments):
    start = time.monotonic()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done.stdout, time.monotonic() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        index = run(folder, "train.py", "0", "only find a sample that comes late")[0].split()[-1]
        losses = {}
        for way, launcher in (("plain", ()), ("watched", ("-m", "nananalyze", "run", "--watch"))):
            printed, seconds = run(folder, *launcher, "train.py", index)
            losses[way] = [line for line in printed.splitlines() if line.startswith("loss ")]
            print(f"{way}: {seconds:.0f} s")
        finite = len(list(itertools.takewhile(lambda line: "nan" not in line, losses["plain"])))
        print(f"{finite} finite losses, then nan; bit for bit equal: {losses['plain'] == losses['watched']}")
        answer = json.loads(run(folder, "-m", "nananalyze", "first-bad", "run.h5", "--json")[0])
        print(f"planted {index}, named {answer['samples']}; trace of {Path(folder, 'run.h5').stat().st_size:,} bytes")
        print(run(folder, "-m", "nananalyze", "first-bad", "run.h5")[0])


if __name__ == "__main__":
    main()
