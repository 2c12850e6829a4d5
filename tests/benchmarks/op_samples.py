"""Runs every float32 sample of torch's own `op_db` under the recorder, forward and backward.

Exits 1 if recording makes one raise or leaves a gap, or if `first-bad` fails on a trace.

python -m tests.benchmarks.op_samples [OP_NAME ...]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import recorder
from analyzer.findings.first_bad import first_bad
from analyzer.reading.run import Run


def run_sample(op, sample):
    """Whether the sample runs."""
    for leaf in tree_leaves((sample.input, sample.args)):
        if torch.is_tensor(leaf) and leaf.is_leaf:
            leaf.grad = None  # the gradient of `sgn` is an immutable zero tensor, which a second pass cannot add to
    try:
        results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
        roots = [result for result in results if torch.is_tensor(result) and result.requires_grad]
        if roots:
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots], retain_graph=True)
    except Exception:
        return False
    return True


def check(op, path):
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    samples = [sample for sample in samples if run_sample(op, sample)]
    raised = 0
    with recorder.Recorder(path, overwrite=True) as rec:
        for sample in samples:
            with rec.step():
                raised += not run_sample(op, sample)
    with Run([path]) as run:
        faults = [gap for gap in first_bad(run).gaps if gap != "no op was recorded"]
    return len(samples), faults + [f"{raised} samples raised"] * bool(raised)


def main():
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and op.name in (sys.argv[1:] or [op.name])]
    total = failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for op in ops:
            try:
                count, faults = check(op, Path(folder) / "run.h5")
            except Exception as error:
                count, faults = 0, [repr(error)]
            total, failed = total + count, failed + bool(faults)
            if faults:
                print(f"{op.full_name}: {'; '.join(faults)}", flush=True)
    print(f"{len(ops)} ops, {total:,} samples, {failed} ops with faults")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
