"""Draws google-bert/bert-base-uncased with a square root at zero in its loss. Downloads the model by name.

python -m tests.benchmarks.real_weights_graph [FOLDER]     FOLDER keeps the trace, the pictures and the report
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch
from transformers import AutoModel, AutoTokenizer

import recorder
from analyzer.render.graph_dot import RED

MODEL = "google-bert/bert-base-uncased"
MOST_BOXES, MOST_SECONDS = 60, 5
SVG = "{http://www.w3.org/2000/svg}"


def record(trace):
    torch.manual_seed(0)
    model = AutoModel.from_pretrained(MODEL)
    sentences = ["The loss was finite.", "The gradients were not.", "Every distance to itself is zero."]
    batch = AutoTokenizer.from_pretrained(MODEL)(sentences, padding=True, return_tensors="pt")

    def step():
        embeddings = model(**batch).pooler_output
        squared = (embeddings[:, None] - embeddings[None]).square().sum(-1)
        loss = squared.sqrt().mean()
        loss.backward()
        return loss

    recorder.record(step, trace, overwrite=True)


def seconds_for(*arguments):
    """The whole command, with Python's start-up."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "from analyzer.commands import main; main()", *arguments], check=True)
    return time.perf_counter() - start


def check(folder):
    trace = folder / "bert.h5"
    record(trace)
    seconds = seconds_for("graph", trace, "-o", folder / "bert.svg")
    seconds_for("graph", trace, "-o", folder / "bert.png")
    report_seconds = seconds_for("report", trace, "-o", folder / "bert.html")
    boxes = [group for group in ElementTree.parse(folder / "bert.svg").iter(f"{SVG}g") if group.get("class") == "node"]
    red = [" ".join(box.itertext()) for box in boxes if any(part.get("fill") == RED for part in box)]
    print(f"graph: {len(boxes)} boxes (at most {MOST_BOXES}) in {seconds:.2f} s (under {MOST_SECONDS} s)")
    print(f"report: {(folder / 'bert.html').stat().st_size / 1e6:.2f} MB in {report_seconds:.2f} s")
    shows_culprit = len(red) == 1 and "SqrtBackward0" in red[0] and "squared.sqrt()" in red[0]
    print(f"the one strong red box is the square root, with its line: {shows_culprit}")
    return len(boxes) <= MOST_BOXES and seconds < MOST_SECONDS and shows_culprit


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(Path(sys.argv[1] if len(sys.argv) > 1 else scratch)))
